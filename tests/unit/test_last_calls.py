"""Which of a script's calls end it, so that their variables can be kept at no cost to later work."""

import ast

import pytest

from nbdist._rank.scripts.last_calls import is_last_call


@pytest.mark.parametrize(
    ("source", "function", "is_last"),
    [
        ("main() #", "main", True),
        ("if __name__ == '__main__':\n    sys.exit(run(parse())) #\nelse:\n    other()", "run", True),
        ("run() #\ndist.destroy_process_group()\nprint(time.time())", "run", True),
        ("try:\n    run() #\nexcept E:\n    report()\nfinally:\n    cleanup()", "run", True),
        ("def main():\n    with a():\n        Trainer().fit() #\nmain()\nother()", "fit", True),
        ("fire.Fire(main) #", "main", True),
        ("study.optimize(trial) #", "trial", False),
        ("run(1) #\nrun(2)", "run", False),
        ("run(1); run(2) #", "run", False),
        ("run(1), run(2) #", "run", False),
        ("evaluate(run()) #", "run", False),
        ("evaluate(model=run()) #", "run", False),
        ("run().evaluate() #", "run", False),
        ("if run(): #\n    evaluate()", "run", False),
        ("if a:\n    main() #\nprint(open('log').read())", "main", False),
        ("try:\n    run() #\nfinally:\n    evaluate()", "run", False),
        ("for rate in rates:\n    if rate:\n        main(rate) #", "main", False),
        ("for rate in rates: main(rate) #", "main", False),
        ("while main(): pass #", "main", False),
        ("[main(rate) for rate in rates] #", "main", False),
    ],
)
def test_the_call_on_the_marked_line(source, function, is_last):
    line = source[: source.index("#")].count("\n") + 1
    assert is_last_call(ast.parse(source), line, function) == is_last
