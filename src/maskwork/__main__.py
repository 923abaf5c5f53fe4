from maskwork.cli import main

main()
