"""What `python -m jaxflash` finds out."""
