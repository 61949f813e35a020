from resurge.cli.main import main

main(prog_name="resurge")
