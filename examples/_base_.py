# `avvp` looks for `custom_imports` beside a config. MMEngine's `Config.fromfile` does not, and needs this.
import sys

sys.path += {"{{fileDirname}}"} - set(sys.path)
