def pytest_addoption(parser):
    parser.addoption("--in-full", action="store_true", help="start each program many times over; it takes minutes")
