"""Example environments, in plain Gymnasium. Name one as `lit_rl.tasks:CoverWorld-v0`."""

import gymnasium as gym

gym.register("CoverWorld-v0", "lit_rl.tasks.cover_world:CoverWorld")
gym.register("LeafHop-v0", "lit_rl.tasks.leaf_hop:LeafHop")
gym.register("OpenSpiel-v0", "lit_rl.tasks.open_spiel:OpenSpielGame")
