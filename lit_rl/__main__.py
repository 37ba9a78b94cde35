from lit_rl.cli.main import main

if __name__ == "__main__":
    main()
