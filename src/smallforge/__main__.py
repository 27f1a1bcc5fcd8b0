from smallforge.cli.main import main

main()
