"""Run the graphopt command, and interrupt it just before its Nth change to the disk.

    python interrupted.py kill|interrupt|terminate|full N ARGUMENTS...

The file that $REFUSE names cannot be replaced or moved, and with $NO_LINKS the file system has no hard links.
Exits with 99 if the command makes fewer changes than that.
"""

import errno
import os
import signal
import sys
import tempfile

from graphopt.cli.main import main

how, countdown = sys.argv[1], int(sys.argv[2])


def before(event, arguments):
    global countdown
    creates = event == "open" and arguments[2] & os.O_CREAT
    changes = {"os.mkdir", "os.rename"} | (set() if how == "full" else {"os.chmod", "os.link", "os.remove", "os.rmdir"})
    if event == "os.link" and os.environ.get("NO_LINKS"):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))
    if event == "os.rename" and os.environ.get("REFUSE") in map(str, arguments[:2]):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
    if creates or event in changes:
        countdown -= 1
        if countdown == 0 and how == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if countdown == 0 and how == "kill":
            os._exit(137)  # tidies no more than SIGKILL does, and Windows has it too
        if countdown == 0:
            signal.raise_signal({"interrupt": signal.SIGINT, "terminate": signal.SIGTERM}[how])


sys.dont_write_bytecode = True
tempfile.tempdir = os.devnull  # clearing up after other processes is no part of the work
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(before)
try:
    del sys.argv[1:3]
    main()
finally:
    if countdown > 0:
        os._exit(99)
