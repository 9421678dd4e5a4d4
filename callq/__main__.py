from callq.cli import main

raise SystemExit(main())
