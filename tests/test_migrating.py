from test_docs import run_code_of


def test_the_page_on_migrating_runs(on_cpu):
    assert run_code_of("migrating.md")["decoded"].shape == (2, 1, 4, 32)
