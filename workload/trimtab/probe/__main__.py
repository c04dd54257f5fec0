import sys

from trimtab.probe.main import main

sys.exit(main(sys.argv[1:]))
