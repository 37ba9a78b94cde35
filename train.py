"""The `lit-rl` command, for use in a checkout: `python train.py --help`."""

from lit_rl.experiments.cli.main import main

if __name__ == "__main__":
    main()
