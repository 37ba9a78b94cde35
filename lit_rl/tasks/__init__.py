"""Example environments, for Gymnasium. Name one as `lit_rl.tasks:CoverWorld-v0`."""

import gymnasium as gym

gym.register("BlindCartPole-v0", "lit_rl.tasks.memory:BlindCartPole", max_episode_steps=500)
gym.register("BlindPendulum-v0", "lit_rl.tasks.memory:BlindPendulum", max_episode_steps=200)
gym.register("Recall-v0", "lit_rl.tasks.memory:Recall")
gym.register("CoverWorld-v0", "lit_rl.tasks.cover_world:CoverWorld")
gym.register("LeafHop-v0", "lit_rl.tasks.leaf_hop:LeafHop")
gym.register("OpenSpiel-v0", "lit_rl.tasks.open_spiel:OpenSpielGame")
gym.register("Hover-v0", "lit_rl.tasks.hover:Hover")
gym.register("Parking-v0", "lit_rl.tasks.parking:Parking", max_episode_steps=100)
gym.register("BitFlip-v0", "lit_rl.tasks.bit_flip:BitFlip")
gym.register("Battery-v0", "lit_rl.tasks.battery:Battery")
gym.register("SensorHopper-v0", "lit_rl.tasks.sensor_hopper:SensorHopper", max_episode_steps=1000)


def __getattr__(name: str) -> type:
    """Gymnasium registers no PettingZoo env, so this one goes by its class: `tasks:NAME`."""
    if name != "OpenSpielAgents":
        raise AttributeError(f"module 'lit_rl.tasks' has no attribute {name!r}")
    from lit_rl.tasks.open_spiel_agents import OpenSpielAgents

    return OpenSpielAgents
