from reg.cli import main

raise SystemExit(main())
