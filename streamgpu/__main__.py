from streamgpu.cli.main import main

main()
