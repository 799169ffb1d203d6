"""Runs the command line in a process of its own."""

import os
import subprocess
import sys

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"}


def python(*words, cwd=None, stdin="", **variables):
    return subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=cwd,
        input=stdin,
        env=ENVIRONMENT | variables,
        capture_output=True,
        encoding="utf-8",
        timeout=180,
    )


def samedevice(*words, **options):
    return python("-m", "samedevice", *words, **options)
