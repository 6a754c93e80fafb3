from kvgrove.cli import main

main()
