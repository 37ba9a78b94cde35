from lit_rl.experiments.cli.main import main

if __name__ == "__main__":
    main()
