"""The `tensorlift` command."""

import signal
import sys

from tensorlift import _native


def main() -> int:
    # Python's own handler could act on Ctrl-C only after the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
