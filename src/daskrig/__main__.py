"""`python -m daskrig`."""

from daskrig._cli import main

if __name__ == "__main__":
    main(prog_name="daskrig")
