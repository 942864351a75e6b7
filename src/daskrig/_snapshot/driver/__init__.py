"""Take the account of a call, on the thread that makes it.

Start at `account`.

    account    writes the account, part by part
    picklers   meet the code in a value, and leave out what workers import
    reach      follows that code to the user's modules, and notes its `findings`
    offers     decides how each variable that it finds there is sent, if at all
    ownership  which of a module's variables belong to each worker, or are caches
    unnamed    what the code depends on without naming it: patches, seeds, `eval`
    compared   refuses values that code tests with `is`, where a copy would fail the test
    recent     knows when an earlier account still holds, so that a loop of `submit` is cheap
"""
