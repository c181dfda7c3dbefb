from onnx_matrix.cli import main

raise SystemExit(main())
