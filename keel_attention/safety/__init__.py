"""The gate, the self-test, crash memory and the flight recorder. Their core is in native/safety."""

from .gate import note_foreign_int8, reset, safe_mode_reason, unguarded
from .recorder import begin_prompt, end_prompt, note_log, note_node, note_unobserved, recording, usage
from .self_tests import start_self_tests, wait_for_self_tests
from .state import free_memory, home
