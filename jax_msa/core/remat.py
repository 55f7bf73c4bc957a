"""The names that residuals carry under `jax.checkpoint`, and the policies that save them."""

import jax

SELECTION = "block_indices"
CONTEXT = "context"  # the name that MaxText's policies give to attention's residuals

save_selection = jax.checkpoint_policies.save_only_these_names(SELECTION)
save_context = jax.checkpoint_policies.save_only_these_names(CONTEXT)
