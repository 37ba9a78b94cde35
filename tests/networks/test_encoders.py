import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from torch import nn

import lit_rl
from lit_rl.envs.spaces.images import image_layout
from lit_rl.envs.spaces.observations import stack
from lit_rl.experiments.cli.main import main
from lit_rl.networks.encoders import GraphEncoder, ImageEncoder
from lit_rl.networks.readers import Graphs
from tests.helpers import Batches, fit
from tests.space_envs import AnySpaces

ROW = spaces.Box(-1, 1, (3,))


def values(policy, observations):
    arrays = stack([policy.observations.encode(item) for item in observations])
    with torch.no_grad():
        return policy.network.value(policy.prepare({k: torch.tensor(x) for k, x in arrays.items()}))


def trained(space):
    """With normalisers that would make padding visible."""
    return fit(lambda: AnySpaces(space, spaces.Discrete(2)), 32, model={"rollout_steps": 8})[
        1
    ].policy


def test_a_set_does_not_change_with_order_or_padding():
    policy, rows = trained(spaces.Sequence(ROW)), np.random.default_rng(0).uniform(-1, 1, (30, 3))
    alone, (empty,) = values(policy, [tuple(rows[:4])]), values(policy, [()])
    together = values(policy, [tuple(rows), (), tuple(rows[[2, 0, 3, 1]]), tuple(rows[:3])])
    torch.testing.assert_close(together[1:3], torch.stack([empty, alone[0]]))
    assert len(together.unique()) == 4


@pytest.mark.parametrize("edge_space", [ROW, None])
def test_a_graph_does_not_change_with_order_or_padding(edge_space):
    policy, rng = trained(spaces.Graph(ROW, edge_space)), np.random.default_rng(0)

    def random_graph(nodes, edges):
        rows = rng.uniform(-1, 1, (nodes + edges, 3))
        return GraphInstance(rows[:nodes], rows[nodes:], rng.integers(nodes, size=(edges, 2)))

    graph, nodes, edges = random_graph(6, 9), rng.permutation(6), rng.permutation(9)
    renamed = np.argsort(nodes)[graph.edge_links[edges]]
    shuffled = GraphInstance(graph.nodes[nodes], graph.edges[edges], renamed)
    rewired = graph._replace(edge_links=renamed)
    empty = GraphInstance(np.zeros((0, 3)), None, None)
    together = values(policy, [random_graph(40, 70), empty, shuffled, rewired])
    torch.testing.assert_close(
        together[1:3], torch.cat([values(policy, [x]) for x in (empty, graph)])
    )
    assert abs(together[3] - together[2]) > 1e-3


def test_a_sets_normaliser_ignores_padding():
    spy = Batches()
    _, ppo = fit(
        "tests.space_envs:Quiz", 128, data={"env_kwargs": {"clue": "set"}}, callbacks=[spy]
    )
    rows = spy.seen[0]["observation"][spy.seen[0]["observation:present"]].double()
    torch.testing.assert_close(ppo.policy.normalizers[0].moments[:2], (len(rows), rows.mean(0)))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((84, 84), (None, 84, 84)),
        ((4, 84, 84), (0, 84, 84)),
        ((210, 160, 3), (2, 210, 160)),
        ((3, 60, 80), (0, 60, 80)),
        ((7, 7, 20), (2, 7, 7)),
        ((4, 96, 96, 3), (3, 96, 96)),
        ((3, 3, 2), None),
        ((128,), None),
    ],
)
def test_image_layouts(shape, expected):
    assert image_layout(spaces.Box(0, 255, shape, np.uint8)) == expected


@pytest.mark.parametrize("side", [9, 50])
def test_both_channel_orders_give_the_same_features(side):
    image, found = np.random.default_rng(0).integers(256, size=(side, side + 3, 3)), []
    for array in (image, image.transpose(2, 0, 1)):
        torch.manual_seed(0)
        policy = lit_rl.PPO().build_policy(spaces.Box(0, 255, array.shape, np.uint8), ROW)
        policy.normalizers.update({"observation": torch.tensor(array[None])})
        found.append(values(policy, [array]))
    torch.testing.assert_close(*found)


def test_rare_symbols_on_a_grid_stay_apart():
    policy = lit_rl.PPO().build_policy(spaces.Box(0, 255, (32, 32), np.uint8), ROW)
    grid = torch.zeros(1, 32, 32, dtype=torch.uint8)
    grid[0, 0, :3] = torch.tensor([1, 2, 3])
    policy.normalizers.update({"observation": grid})
    assert policy.prepare({"observation": grid})["observation"].unique().diff().min() > 0.3
    assert len(policy.prepare({"observation": grid})["observation"].unique()) == 4


def test_a_large_image_does_not_make_a_large_network():
    encoder = ImageEncoder(spaces.Box(0, 1, (3, 720, 1280)))
    assert sum(weight.numel() for weight in encoder.parameters()) < 3e6


class Mine(nn.Module):
    def __init__(self, space, width=3):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(space.shape[0], width), nn.Dropout())

    def forward(self, x):
        return self.layers(x)


def test_a_config_chooses_encoders_and_the_checkpoint_rebuilds_them():
    encoders = (
        "{a.b: {class_path: tests.networks.test_encoders.Mine, init_args: {width: 5}}, keys/0: mlp}"
    )
    keys = "--data.env=tests.space_envs:Quiz --data.env_kwargs.clue=nested --total_steps=1"
    main(
        [
            "fit",
            "--config=ppo_default",
            *keys.split(),
            "--run_dir=a",
            f"--model.network.encoders={encoders}",
        ]
    )
    assert lit_rl.load("a").network.critic_encoder.widths == [5, 64, 2]


def test_a_shared_network_has_one_body():
    separate, shared = (
        lit_rl.PPO(hidden_sizes=[10], network={"shared": x}).build_policy(ROW, ROW)
        for x in (False, True)
    )
    counts = [sum(weight.numel() for weight in x.parameters()) for x in (separate, shared)]
    assert counts[0] - counts[1] == 3 * 10 + 10


@pytest.mark.parametrize(
    ("encoders", "message"),
    [
        ({"observaton": "mlp"}, "observaton.*observation"),
        ({"observation": "graph"}, "graph.*Box"),
        ({"observation": "cnn"}, r"image.*\(4,\)"),
        ({"observation": "lstm"}, "lstm.*cnn"),
        ({"observation": "os.system"}, "os.system"),
        ({"observation": {"class_path": Mine, "init_args": {"depth": 1}}}, "depth"),
    ],
)
def test_a_bad_encoder_is_named(encoders, message):
    with pytest.raises(lit_rl.InputError, match=message):
        fit(model={"network": {"encoders": encoders}})


def test_a_graphs_first_node_is_read_out_and_an_empty_graph_gives_zeros():
    encoder = GraphEncoder(spaces.Graph(spaces.Box(0, 1, (2,)), None), width=4, first_node=True)
    x, no_links = torch.randn(5, 2), torch.zeros(2, 0, dtype=torch.long)
    together = encoder(Graphs(x, no_links, None, torch.tensor([0, 0, 2, 2, 2]), 3))
    alone = encoder(Graphs(x[[0, 2]], no_links, None, torch.tensor([0, 2]), 3))
    torch.testing.assert_close(together[:, -4:], alone[:, :4])
    assert not together[1].any()


class WithoutSize(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, sets):
        return torch.zeros(int(sets.batch.max()) + 1, 3).index_add(0, sets.batch, sets.x)


def test_an_encoder_that_loses_an_empty_set_is_named():
    class LastIsEmpty(AnySpaces):
        def __init__(self, env_index):
            super().__init__(spaces.Sequence(ROW), spaces.Discrete(2))
            self.items = (np.zeros(3, np.float32),) * (env_index < 3)

        def reset(self, *, seed=None, options=None):
            return self.items, {}

    with pytest.raises(lit_rl.InputError, match=r"encoders\.observation.*`size`"):
        fit(LastIsEmpty, model={"network": {"encoders": {"observation": WithoutSize}}})
