"""Passwords, keys and tokens among an env's arguments."""

from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

import lit_rl
from lit_rl.envs.arguments import recorded
from lit_rl.experiments.cli.main import main
from tests.envs import Clock
from tests.quick_runs import quick_fit

SECRET = "made-up-SECRET"


class Exchange(Clock):
    def __init__(self, api_key, url="", terminal=3):
        super().__init__(terminal)
        assert api_key.startswith(SECRET)


class Tracker(CSVLogger):
    def __init__(self, save_dir: str, api_key: str | None = None):
        super().__init__(save_dir)


def files_with_it():
    return [x for x in Path().rglob("*") if x.is_file() and SECRET.encode() in x.read_bytes()]


@pytest.mark.parametrize(
    "arguments",
    [
        *({name: SECRET} for name in ["password", "db_pass", "apiKey", "API_KEY", "hf_token"]),
        *({name: SECRET} for name in ["aws_secret_access_key", "client_secret", "license_key"]),
        *({name: SECRET} for name in ["api_key_prod", "password_db", "passcode", "db_pw"]),
        {"command": ["simulator", "--password", SECRET]},
        {"proxy": f"me:{SECRET}@proxy.invalid:80"},
        {"dsn": f"host=db.invalid password='a {SECRET}'"},
        {"openai_key": f"sk-123-{SECRET}"},
        {"key": SECRET, "alpaca_key": SECRET, "args": ["--port", "1", "--api-key", SECRET]},
        {"auth": ("me", SECRET)},
        {"credentials": {"me": SECRET}},
        {"feeds": [{"headers": {"Authorization": f"Bearer {SECRET}"}}]},
        {"url": f"postgresql://me:{SECRET}@db.invalid/x"},
        {"url": f"redis://:p@ss/{SECRET}@db.invalid"},
        {"mirrors": [f"https://{SECRET}@git.invalid/x"]},
        {"url": f"https://prices.invalid/v1?symbol=X&key={SECRET}"},
        {"dsn": f"Server=db.invalid;Uid=me;Pwd={SECRET};"},
        {"token": SECRET.encode()},
    ],
    ids=str,
)
def test_a_secret_is_recorded_by_a_hash(arguments):
    assert SECRET not in repr(once := recorded(arguments))
    assert recorded(once) == once


def test_what_only_looks_like_one_is_kept():
    plain = {"obs_key": "position", "max_tokens": 5, "pad_token": "<pad>", "api_key": None}
    plain |= {"token_file": "a.txt", "url": "http://db.invalid:80/a@b?x=1", "author": "me"}
    plain |= {"camera_key": "robot0_eye_in_hand_image", "state_key": "robot0_proprio-state"}
    plain |= {"api_key_file": "a.txt", "command": ["simulator", "--level", "3"]}
    assert recorded(plain) == plain


def test_secrets_reach_no_file_logger_or_message(notices):
    given = {"api_key": SECRET, "url": f"postgresql://me:{SECRET}@db.invalid/x"}
    keys = {"run_dir": "run", "eval_every": 32, "logger": CSVLogger("theirs")}
    run, _ = quick_fit(Exchange, 32, data={"env_kwargs": given}, **keys)
    quick_fit(Exchange, 64, data={"env_kwargs": given | {"api_key": f"{SECRET}-2"}}, **keys)
    lit_rl.report(run, "report.html")
    assert not files_with_it()
    assert SECRET not in notices.text
    with pytest.raises(lit_rl.InputError, match=r"env_kwargs\.api_key"):
        lit_rl.evaluate(run, env=Exchange)
    assert lit_rl.evaluate(run, 1, env=Exchange, env_kwargs=given)["lengths"] == [3]


def test_a_flag_gives_a_secret_again_and_a_loggers_key_is_left_out(notices):
    logger = f"{{class_path: {__name__}.Tracker, init_args: {{save_dir: x, api_key: {SECRET}}}}}"
    secret, env = f"--data.env_kwargs.api_key={SECRET}", f"--data.env={__name__}:Exchange"
    first = "--config=ppo_default", "--run_dir=run", "--total_steps=1", "--model.rollout_steps=2"
    main(["fit", *first, env, secret, f"--trainer.logger={logger}"])
    main(["fit", "--config=run/config.yaml", "--total_steps=32", secret])
    assert lit_rl.Run("run").metrics()[-1]["env_steps"] == 32
    assert "not exact" not in notices.text
    assert not files_with_it()
