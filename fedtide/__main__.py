from fedtide.cli import main

main()
