from tests.frameworks import apart

collect_ignore = [path.name for path in apart.FILES]  # test_apart.py runs them, and so does pytest if they are named
