"""Times jaxflash against other attention kernels. Run `python -m benchmarks --help`."""
