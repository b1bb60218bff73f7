"""Finding where a NaN first appeared.

Making a NaN is no error, as a `where` may discard it. So each element carries the time at which its NaN was born
(`births`), which says the operation and the loop steps (`timeline`), and only one that reaches the user is reported
(`watching`).
"""
