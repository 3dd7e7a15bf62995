from optimum_gen_hpu.execution.buckets import Buckets, all_buckets


def test_the_default_buckets():
    buckets = Buckets(max_length=1000)
    assert all_buckets(buckets.rows, 48) == [1, 2, 4, 8, 12, 16, 24, 32, 48]
    assert all_buckets(buckets.prompt, 1000) == [32, 64, 128, 192, 256, 384, 512, 768, 1000]
    assert all_buckets(buckets.length, 1000) == [128, 192, 256, 384, 512, 768, 1000]


def test_a_step_gives_its_multiples_and_limits_cut_the_last_bucket():
    buckets = Buckets(step=40, max_length=100, max_rows=6)
    assert all_buckets(buckets.length, 100) == all_buckets(buckets.prompt, 100) == [40, 80, 100]
    assert all_buckets(buckets.rows, 6) == [1, 2, 4, 6]
