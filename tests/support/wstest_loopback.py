"""Autobahn's wstest (Python 2.7), which would otherwise listen on every interface whatever its URL says."""

import functools
import sys

from autobahntestsuite import fuzzing, wstest

fuzzing.listenWS = functools.partial(fuzzing.listenWS, interface="127.0.0.1")
sys.argv += ["--webport", "0"]  # No web server sharing the working folder.
wstest.run()
