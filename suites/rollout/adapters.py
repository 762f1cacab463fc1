"""Adding or removing an adapter does that and no more, and says so."""

from .answers import Violation
from .configs import Config
from .trace import AdapterCall


def check_adapter_call(call: AdapterCall, config: Config) -> None:
    if call.adds:
        # One other goes only if there is no room for it.
        wanted = call.before | {call.lora_id}
        count = min(len(wanted), config.arguments()["max_cpu_loras"])
        right = call.result and {call.lora_id} <= call.after <= wanted and len(call.after) == count
    else:
        was_loaded = call.lora_id in call.before
        right = call.result == was_loaded and call.after == call.before - {call.lora_id}
    if not right:
        raise Violation(
            "adapters",
            f"{'add' if call.adds else 'remove'}_lora({call.lora_id}) returned {call.result}, "
            f"and took the list from {sorted(call.before)} to {sorted(call.after)}",
        )
