"""`compare`: players meet the same cases, and each is set against the first."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lit_rl.algorithms.constraints import checked_limits
from lit_rl.envs.agent_settings import check_player, is_run
from lit_rl.envs.arguments import recorded_wrappers, same
from lit_rl.envs.recipe import EnvSource, name_of
from lit_rl.envs.scenarios import Scenarios, read_scenarios
from lit_rl.experiments.differences import results
from lit_rl.policy.contestant import Cases, Contestant, Overrides
from lit_rl.policy.policies import Policies
from lit_rl.policy.traces import Tracer, trace_path, write_traces
from lit_rl.utils.errors import InputError
from lit_rl.utils.extras import import_extra
from lit_rl.utils.files import output_path
from lit_rl.utils.notices import log


def compare(
    *players: Any,
    episodes: int | None = None,
    seed: int = 0,
    scenarios: Scenarios | None = None,
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_attrs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    max_steps: int | None = None,
    limits: Mapping[str, float] | None = None,
    output: str | os.PathLike[str] | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> list[dict[str, Any]]:
    """Play each player once on each case, and return what `compare --json` prints.

    Args:
        players: Two or more, or a list of them. Each is a run, a checkpoint, a function from an
            observation to an action, its `module:name`, or `random`. The first is the baseline.
        episodes: How many seeds to play; by default 20.
        seed: Chooses those seeds. They are the ones that `evaluate` plays.
        scenarios: The cases to play in their place: a list, or a file with one.
        env: The env; by default that of the first run among the players.
        env_kwargs: Override that run's arguments.
        env_attrs: Replace the attributes that it had set in its envs, such as a curriculum's level.
        wrappers: For all players. By default a run has its own, and the others the first run's.
        max_steps: Cuts an episode short, with a notice.
        limits: On mean episode sums of `info`; by default the runs' `model.constraints`.
        output: An `.html` file for the page.
        trace: A `.csv` or `.parquet` file to write every step to.
    """
    if len(players) == 1 and isinstance(players[0], list | tuple):
        players = tuple(players[0])
    if len(players) < 2:
        raise InputError("compare takes two players or more. To score one, use evaluate.")
    cases, trace_file = Cases.of(episodes, seed, scenarios), trace_path(trace)
    page = None if output is None else output_path(output, ".html")
    if page:
        import_extra("matplotlib", "report")
    contestants = _on_one_task(players, Overrides(env, env_kwargs, env_attrs, wrappers, max_steps))
    if limits is None:
        limits = {key: x for each in reversed(contestants) for key, x in each.limits.items()}
    limits = checked_limits(limits, "limits")
    listed = set() if scenarios is None else {repr(x.as_entry()) for x in read_scenarios(scenarios)}
    for each in contestants:
        if not listed.isdisjoint(map(repr, each.chosen_on)):
            log.warning(f"{each.name} was chosen on some of these scenarios, so they flatter it.")
    has_agents = any(isinstance(x.policy, Policies) for x in contestants)
    tracers = [Tracer(x.name) for x in contestants if trace_file or (page and not has_agents)]
    played = {
        x.name: x.play(cases, tracers[number] if tracers else None, paired=True)
        for number, x in enumerate(contestants)
    }
    found = results(played, cases.labels, limits)
    if trace_file:
        write_traces(trace_file, tracers, cases.labels)
    if page:
        from lit_rl.experiments.compare_page import write_page

        write_page(page, name_of(contestants[0].recipe.env), found, cases.labels, tracers)
    return found


def _on_one_task(players: Sequence[Any], given: Overrides) -> list[Contestant]:
    """All get the first run's env. A run keeps its wrappers, which may make what it observes."""
    for player in players:
        check_player("A player", player)
    host = Contestant.of(first := next(filter(is_run, players), players[0]), given)
    shared = given._replace(env=host.recipe.env, env_attrs={})
    contestants: list[Contestant] = []
    for player in players:
        if player is first or not is_run(player):
            own = host if player is first else host.replaced_by(player)
        else:
            own = Contestant.of(player, shared)
            if not same(
                recorded_wrappers(own.recipe.wrappers), recorded_wrappers(host.recipe.wrappers)
            ):
                log.warning(
                    f"{own.name} has other wrappers than {host.name}, and each plays with its own. "
                    "If they change the rewards or the episodes' ends, the scores don't compare."
                )
            opponents = [(x.recipe.agents.frozen, x.recipe.against) for x in (own, host)]
            if opponents[0] != opponents[1]:
                raise InputError(f"{own.name} and {host.name} are scored against other opponents")
            own = replace(
                own,
                recipe=replace(own.recipe, kwargs=host.recipe.kwargs),
                settings=host.settings,
                max_steps=host.max_steps,
                most_envs=host.most_envs,
            )
        is_taken = any(x.name == own.name for x in contestants)
        contestants.append(replace(own, name=own.name + f" ({len(contestants) + 1})" * is_taken))
    return contestants
