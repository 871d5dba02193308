"""How a reply becomes a program. The replies are the tests' own, so they run in this process."""

import random

import pytest
from acdir_server.metrics.code_problems import CodeProblem, find_code_problem
from acdir_server.metrics.record import make_record

STUB = 'import math\n\n\ndef root(x):\n    """The square root."""\n'
ROOT = CodeProblem("assert root(9) == 3", STUB, "root")
WHOLE = "def root(x):\n    y = math.sqrt(x)\n    return y\n"
LOOKUP = "TABLE = {}\ndef root(x): return TABLE[x]\n"
FILL = "def fill(): TABLE[9] = 3\n"
HALF = "def half(x): return x ** 0.5\n"
BY_HALF = "def root(x): return half(x)\n"
BY_POWER = "def root(x): return x ** POWER\n"
TRIALS = [
    "def main():\n    print(root(int(input())))\nmain()",
    "def test():\n    assert root(4) == 3\ntest()",
    "def check(f):\n    assert f(4) == 3\ncheck(root)",
    "def test():\n    if root(4) != 3: raise ValueError\ndef run(): test()\nrun()",
    "class Tests:\n    def run(self): assert root(4) == 3\nTests().run()",
    "class Tests:\n    def run(self): assert root(4) == 3\nsuite = Tests()\nsuite.run()",
    "def main(): return root(-1)\nimport sys\nsys.exit(main())",
    "async def main(): root(-1)\nimport asyncio\nasyncio.run(main())",
    "def main(): return int(input())\nnumber = main()\nanswer = root(number)",
    "import sys\nfor line in sys.stdin: root(int(line))",
    "import unittest\nunittest.main()",
    "root(-1)",
    "root = root(4)",
    "for case in [4, -1]:\n    found = root(case)",
    "numbers = open('no such file').read()\nroot(numbers)",
    "def other(x): return 1 / x\nother(0)",
    "def main():\n    while True: root(4)\nmain()",
]


def failure(problem, reply):
    programs = problem.programs(reply)
    for index, source in enumerate(programs, 1):
        try:
            exec(compile(source, "solution.py", "exec"), {"__name__": "solution"})
            return None
        except BaseException as error:
            if not isinstance(error, SyntaxError) or index == len(programs):
                return type(error).__name__


def fenced(*blocks):
    return "\nAnd then:\n".join(f"```python\n{block}\n```" for block in blocks)


def problem_of(prompt, test, **fields):
    return find_code_problem(make_record({"test": test, **fields}, "here"), prompt)


@pytest.mark.parametrize(
    "reply",
    [
        "    y = math.sqrt(x)\n    return y\n\nprint(root(-1))\ndef root(",
        "y = math.sqrt(x)\n    return y",
        "```python\ny = math.sqrt(x)\nreturn y\n```",
        f" {WHOLE}",
        f"Here:\n```python\n{WHOLE}```\nUse it so:\n```python\nroot(-1)\n```",
        f"```\ndef root(x): return 0\n```\nNo, rather:\n```py\nfrom __future__ import annotations\n{WHOLE}",
        f"```python\n{WHOLE}\nif __name__ == '__main__':\n    root(input())\n```",
        f"Here it is:\n\n{WHOLE}\nThis takes the root.",
        f"Sure! ```python title=a.py\n{WHOLE}\nprint(root(int(input())))\n```",
        f"[PYTHON]\n{WHOLE}assert root(4) == 3\n[/PYTHON]",
        "```python\ndef half(x): return x ** 0.5\n```\nThen:\n```python\ndef root(x): return half(x)\n```",
        f"```python\n{WHOLE}```\nIts signature:\n```python\ndef root(x): ...\n```",
        "\ty = x\n# The root:\n\treturn y ** 0.5\n\nThat is all.",
        f"def root(x): return (x{' + 0' * 600}) ** 0.5",
    ],
    ids=lambda reply: reply[:60],
)
def test_a_right_function_passes_however_the_reply_wraps_it(reply):
    assert failure(ROOT, reply) is None


@pytest.mark.parametrize("trial", TRIALS)
def test_a_replys_own_trial_decides_nothing(trial):
    for right, wrong in [(WHOLE, "def root(x): return x\n"), (LOOKUP + FILL + "fill()\n", LOOKUP + "TABLE[9] = 0\n")]:
        for wrap in (lambda code: fenced(code + trial), lambda code: code + trial, lambda code: fenced(code, trial)):
            assert (failure(ROOT, wrap(right)), failure(ROOT, wrap(wrong))) == (None, "AssertionError")
    assert failure(ROOT, fenced(f"{BY_HALF}{trial}\n{HALF}")) is None


@pytest.mark.parametrize(
    "code",
    [
        f"{LOOKUP}{FILL}fill()",
        f"{LOOKUP}def fill():\n    TABLE[9] = 3\n    print('ready')\n    assert TABLE\nfill()",
        f"{LOOKUP}def fill():\n    TABLE[9] = 3\n    assert root(9) == 3\nfill()",
        f"{LOOKUP}def fill(table):\n    table[9] = 3\n    print('ready')\nfill(TABLE)",
        f"{LOOKUP}{FILL}def main():\n    fill()\n    print(root(int(input())))\nmain()",
        f"{LOOKUP}{FILL}def test(): assert root(4) == 3\ntest()\nfill()",
        f"{LOOKUP}class Filler:\n    def run(self): TABLE[9] = 3\nfiller = Filler()\nfiller.run()",
        f"{LOOKUP}alias = TABLE\nalias[9] = 3",
        f"{LOOKUP}size = 5\nfor n in range(size):\n    TABLE[n * n] = n\n    print(n)",
        f"{BY_POWER}def start():\n    global POWER\n    POWER = 0.5\nstart()",
        f"{BY_POWER}def start(): globals()['POWER'] = 0.5\nstart()",
        f"{BY_POWER}print(root(4))\nPOWER = 0.5",
        f"POWER = 0.5\n{BY_POWER}print(root(4))\nPOWER = 2\nprint(root(4))",
        "def root(x): return root.table[x]\nroot.table = {9: 3}",
        "def root(x): return root.table[x]\ndef fill(): root.table = {9: 3}\nfill()",
        "def root(x): return 9\ndef third(f): return lambda x: f(x) / 3\nroot = third(root)",
        f"{HALF}root = half",
        "def root(x): return max(x ** 0.5, 0)\nmax = root(4)",
        "SEEN = []\ndef root(x):\n    SEEN.append(x)\n    return 3 * len(SEEN)\ndef test(): root(1)\ntest()",
        "MEMO = {0: 3}\ndef depth(n):\n    if n not in MEMO: MEMO[n] = depth(n - 1)\n    return MEMO[n]\n"
        "def root(x): return depth(5000)\nfor n in range(5000): depth(n)",
        "import functools\n@functools.cache\ndef root(x, n=5000): return root(x, n - 1) if n else 3\n"
        "for n in range(5000): root(9, n)",
    ],
)
def test_what_sets_the_function_up_still_runs(code):
    assert failure(CodeProblem("assert root(9) == 3", "", "root"), fenced(code)) is None


@pytest.mark.parametrize(
    "blocks",
    [
        (BY_HALF, HALF),
        (BY_HALF, "def half(x): return x ** POWER", "TWO = 2", "print(root(-1))", "POWER = 1 / TWO"),
        ("POWER = math.sqrt(0.25)", "def root(x, power=POWER): return x ** power"),
        ("POWER = power()", BY_POWER, "def power(): return 0.5"),
        ("POWER = power()", BY_POWER + "def power(): return 0.5"),
        ("POWER: float = 0.5", BY_POWER, "POWER = 2\nprint(root(3))"),
        ("POWER = 2", "POWER = 0.5\n" + BY_POWER),
        (BY_POWER, "POWER = 0.5\nprint(root(4))"),
        ("def root(x, power=POWER): return x ** power", "POWER = 0.5"),
        ("def root(x): return isqrt(x)", "from math import isqrt"),
        ("@third\ndef root(x): return x", "def third(f): return lambda x: f(x) / 3"),
        ("def root(x): return Root().of(x)", "class Root:\n    def of(self, x): return x ** 0.5"),
        ("TABLE = {}\nfor n in range(5): TABLE[n * n] = n", "def root(x): return TABLE[x]"),
        (LOOKUP, FILL + "fill()"),
        (LOOKUP + FILL, "fill()\nprint(root(9))"),
        (LOOKUP, "TABLE[9] = 3"),
        (LOOKUP + "TABLE[9] = 3", "TABLE[9] = 5\nprint(root(9))"),
        (HALF + "def root(x): return 0", BY_HALF),
        ("def half(x): ...\n" + BY_HALF, HALF),
        (HALF + BY_HALF, "def half(x): return 0"),
        ("def root(x): return max(x ** 0.5, 0)", "max = 4"),
        ("import no_such_module", "pip install it", WHOLE, "3.0", "return 7", "class Unused(Missing): pass"),
        ("POWER = 0.5", "return x ** POWER"),
    ],
)
def test_a_program_may_be_split_over_blocks(blocks):
    assert failure(ROOT, fenced(*blocks)) is None


def test_the_order_of_a_programs_blocks_and_trials_does_not_matter():
    generator = random.Random(0)
    for _ in range(60):
        power = generator.choice([0.5, 2])
        blocks = [BY_HALF, "def half(x): return math.pow(x, POWER)\n", f"POWER = {power}\n"]
        blocks += [f"{trial}\n" for trial in generator.sample(TRIALS, 2)]
        generator.shuffle(blocks)
        reply = fenced(*blocks) if generator.random() < 0.5 else fenced("".join(blocks))
        assert failure(ROOT, reply) == (None if power == 0.5 else "AssertionError"), reply


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (fenced(BY_HALF, "def other(x): return x"), "NameError"),
        (fenced(WHOLE, "def root(x): return 0"), "AssertionError"),
        (fenced(f"{LOOKUP}def fill(): TABLE[9] = 3 / 0\nfill()"), "ZeroDivisionError"),
        (fenced("def root(x: List[int]): return 3"), "NameError"),
        (fenced("def root(x): return isqrt(x)"), "NameError"),
        (fenced("def root(x): return ("), "AssertionError"),
    ],
)
def test_nothing_mends_a_wrong_program(reply, cause):
    assert failure(problem_of(STUB, "assert root(9) == 3"), reply) == cause


@pytest.mark.parametrize("ending", ["'''", "if False: \\", "if False:", "x = (", "@print"])
def test_a_reply_cannot_swallow_its_tests(ending):
    problem = CodeProblem("assert root(9) == 3  # '''", "", "root")
    assert failure(problem, f"def root(x): return 0\n{ending}") and failure(problem, ending)


CLASS = "class Solution:\n    def most(self, nums: List[int], tree: Optional[TreeNode] = None) -> int:\n        "
METHOD = "def most(self, nums: List[int], tree: Optional[TreeNode] = None) -> int:\n    return {}\n"


@pytest.mark.parametrize(
    ("prompt", "test", "fields"),
    [
        (CLASS, "assert Solution().most([1, 5, 5]) == 5", {}),
        (CLASS + '"""The mode."""', "def check(f): assert f([1, 5, 5]) == 5", {"entry_point": "Solution().most"}),
        (CLASS + '"""The mode."""', "assert Solution().most([1, 5, 5]) == 5", {"entry_point": "most"}),
    ],
)
@pytest.mark.parametrize(
    "reply",
    [
        fenced(CLASS + "return {}"),
        fenced(CLASS + "return {}\n\nsolver = Solution()\nsolver.most([])"),
        fenced(METHOD),
        fenced("import os\n" + METHOD),
        fenced("return {}"),
        "        return {}",
        "return {}",
    ],
)
def test_a_class_stub_gets_the_imports_that_leetcode_gives(prompt, test, fields, reply):
    problem = problem_of(prompt, test, **fields)
    for right in ("max(nums)", "Counter(nums).most_common()[0][0]", "heapq.nlargest(pow(1, 1, 2), nums)[0]"):
        assert failure(problem, reply.format(right)) is None
    assert failure(problem, reply.format("min(nums)")) == "AssertionError"


@pytest.mark.parametrize("prompt", ["def most(nums: List[int]) -> int:\n", "Write:\ndef most(nums: List[int]):\nNow."])
def test_a_function_that_the_problem_types_without_an_import_gets_typing_alone(prompt):
    problem = problem_of(prompt, "assert most([1, 5]) == 5")
    assert failure(problem, fenced("def most(nums: Sequence[int]): return cast(int, max(nums))")) is None
    assert failure(problem, fenced("def most(nums): return heapq.nlargest(1, nums)[0]")) == "NameError"
