from blocknas.cli.app import main

main()
