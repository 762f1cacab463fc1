def test_sum(on_device):
    assert on_device("sum_of_ones", 1025) == 1025
