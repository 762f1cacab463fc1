"""The provider here is at version 0.10.0."""

import pytest

CASES = {
    "trying": """
        from vllm.engine import Engine
        try:
            from vllm.a import A  # !vllm.a; try
            def later():
                from vllm.b import B  # !vllm.b
        except ImportError:
            pass
        try:
            from vllm.engine import C  # !engine.C
        except ModuleNotFoundError:
            pass
        try:
            import vllm.d  # !vllm.d
        except ImportError as error:
            raise RuntimeError("needed") from error
        try:
            Engine.e  # !Engine.e
        except ImportError:
            pass
        try:
            Engine.f  # !Engine.f; try
        except:
            pass
        with contextlib.suppress(AttributeError):
            Engine.g  # !Engine.g; try
    """,
    "a_catch_all_that_only_reports": """
        from vllm.engine import Engine
        from vllm.layers import repack
        def run(self):
            try:
                repack(1)  # !layers.repack(bits)
            except Exception as error:
                logger.error(f"no luck: {error}")
            try:
                Engine.a()  # !Engine.a
                done = True
            except:
                traceback.print_exc()
                done = False
            try:
                weight = self.weights.get("w")
                if weight is None:
                    return None
                repack(weight)  # !layers.repack(bits)
            except (OSError, BaseException) as error:
                return {"done": False, "why": str(error)}
            try:
                return Engine.b  # !Engine.b
            except Exception:
                self._logger.exception("no luck")
                return None
    """,
    "a_handler_that_does_more": """
        from vllm.engine import Engine
        from vllm.layers import repack
        def run():
            try:
                repack(1)  # !layers.repack(bits); try
            except TypeError as error:
                logger.error(error)
            try:
                repack(1)  # !layers.repack(bits); try
            except Exception as error:
                logger.error(error)
                repack(1, 2)
            try:
                import vllm.extra  # !vllm.extra; try
            except Exception as error:
                logger.error(error)
            try:
                size = Engine.size  # !Engine.size; try
            except Exception:
                print("assuming 16")
                size = 16
            try:
                return repack(1)  # !layers.repack(bits); try
            except Exception as error:
                logger.error(error)
            return repack(1, 2)
    """,
    "fallbacks": """
        try:
            from vllm.engine import Engine
        except ImportError:
            from vllm.old import Engine  # !vllm.old; unused fallback
        try:
            from vllm.new import Both  # !vllm.new; try
        except ImportError:
            from vllm.older import Both  # !vllm.older
        try:
            from sglang import Other
        except ImportError:
            from vllm.instead import Other  # !vllm.instead
    """,
    "flags": """
        from vllm.engine import Engine
        try:
            import vllm.new  # !vllm.new; try
            HAS_NEW = True
        except ImportError:
            HAS_NEW = False
        if HAS_NEW:
            Engine.new  # !Engine.new; try
        else:
            Engine.old  # !Engine.old
    """,
    "probes": """
        import inspect
        from typing import TYPE_CHECKING
        from vllm.engine import Engine
        from vllm.layers import FusedMoE, repack
        if TYPE_CHECKING:
            from vllm.hints import Hint  # !vllm.hints; TYPE_CHECKING
        async def run(engine: Engine, other):
            if hasattr(engine, "a"):
                engine.a(), engine.b()  # !Engine.a; hasattr !Engine.b; hasattr
            else:
                engine.c()  # !Engine.c
            if not hasattr(engine, "reset"):
                engine.d()  # !Engine.d; hasattr
            if hasattr(other, "unrelated"):
                engine.e()  # !Engine.e
            if other or hasattr(engine, "f"):
                engine.f()  # !Engine.f
            hasattr(engine, "g") and engine.g()  # !Engine.g; hasattr
            if "perm" in inspect.signature(repack).parameters:
                repack(1, 2, perm=3)  # !layers.repack(perm); signature check
            if isinstance(FusedMoE, type):
                FusedMoE.load  # !FusedMoE.load; class check
            if not hasattr(engine, "h"):
                return
            engine.h()  # !Engine.h; hasattr
    """,
    "helpers": """
        import vllm
        from packaging.version import Version
        IS_OLD = Version(vllm.__version__) < Version("0.9")
        def vllm_version_is(wanted):
            return Version(vllm.__version__) == Version(wanted)
        def is_version_ge(pkg="vllm", minver="0.7.3"):
            return Version(get_version(pkg)) >= Version(minver)
    """,
    "versions": """
        import torch, vllm
        from packaging import version
        from vllm.engine import Engine
        from verl.helpers import IS_OLD, is_version_ge, vllm_version_is
        CURRENT = version.parse(vllm.__version__)
        if CURRENT >= version.parse("0.11.0"):
            Engine.a  # !Engine.a; version check
        else:
            Engine.b  # !Engine.b
        if vllm.__version_tuple__ < (0, 9):
            Engine.c  # !Engine.c; version check
        if version.parse(torch.__version__) >= version.parse("2.8"):
            Engine.d  # !Engine.d
        if vllm_version_is("0.10.0"):
            Engine.e  # !Engine.e
        else:
            Engine.f  # !Engine.f; version check
        if is_version_ge(minver="0.25.0"):
            Engine.g  # !Engine.g; version check
        if is_version_ge("torch", "2.8"):
            Engine.h  # !Engine.h
        if IS_OLD:
            Engine.i  # !Engine.i; version check
            import verl.only_for_old, verl.also_by_name, verl.vendored.llm
        ENTRY = "verl.also_by_name.Server"
        if supports(vllm.__version__):
            Engine.j  # !Engine.j; version check
    """,
    "only_for_old": "from vllm.ancient import Thing  # !vllm.ancient; version check",
    "also_by_name": "from vllm.ancient import Thing  # !vllm.ancient",
    "vendored/llm": "from . import worker",
    "vendored/worker": "from . import llm\nimport vllm.ancient  # !vllm.ancient; version check",
    "callers": """
        from vllm.engine import Engine
        from verl.helpers import IS_OLD
        def old_way():
            Engine.a  # !Engine.a; version check
        def either_way():
            Engine.b  # !Engine.b
        def far_below():
            Engine.c  # !Engine.c
        def choose():
            if not IS_OLD:
                return either_way
            return old_way, either_way
        def serve():
            try:
                far_below()
            except Exception:
                pass
    """,
}


@pytest.fixture(scope="module")
def results(compare):
    return compare(CASES)


@pytest.mark.parametrize("case", CASES)
def test_only_a_guard_that_holds_counts(results, case):
    found, expected = results[case]
    assert found == expected
