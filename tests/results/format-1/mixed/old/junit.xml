<?xml version='1.0' encoding='utf-8'?>
<testsuites name="vhil old" tests="4" failures="2" errors="0" time="0.015"><testsuite name="old.mine" tests="4" errors="0" failures="2" skipped="2" time="0.015"><properties><property name="target" value="old" /><property name="vhil" value="unknown" /><property name="torch" value="2.11.0" /><property name="vllm" value="0.25.1+cpu" /><property name="verl" value="0.9.1" /><property name="ray" value="2.61.0" /><property name="transformers" value="5.9.0" /><property name="dtype" value="float32" /><property name="python" value="3.11.7" /><property name="devices" value="2 x AMD EPYC" /></properties><testcase name="test_failed" classname="old.mine.test_it" time="0.007"><failure message="broken&#10;Rerun: vhil run mine/test_it.py::test_failed --target old.toml" type="assertion">broken
Rerun: vhil run mine/test_it.py::test_failed --target old.toml

assertion, blame: stack

mine/test_it.py:3: in test_failed
    def test_failed(): assert 0, "broken"
                       ^^^^^^^^^^^^^^^^^^
E   AssertionError: broken
E   assert 0</failure><system-out>attempt 1 was failed: broken</system-out></testcase><testcase name="test_flaky" classname="old.mine.test_it" time="0.004"><failure message="only at first (flaky: it then passed)&#10;Rerun: vhil run mine/test_it.py::test_flaky --target old.toml" type="assertion">only at first (flaky: it then passed)
Rerun: vhil run mine/test_it.py::test_flaky --target old.toml

assertion, blame: stack

mine/test_it.py:8: in test_flaky
    assert len(seen) &gt; 1, "only at first"
E   AssertionError: only at first
E   assert 1 &gt; 1
E    +  where 1 = len([1])</failure><system-out>attempt 1 was failed: only at first</system-out></testcase><testcase name="test_known" classname="old.mine.test_it" time="0.002"><skipped message="as listed (known issue https://example.org/1)" type="known" /></testcase><testcase name="test_skipped" classname="old.mine.test_it" time="0.002"><skipped message="not here" type="skipped" /></testcase></testsuite></testsuites>