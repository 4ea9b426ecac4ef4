"""Run `gaussiantoken eval` as a script, and exit with an error if rFID cannot be computed."""

import sys

from gaussiantoken.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]], eval_requires_rfid=True)
