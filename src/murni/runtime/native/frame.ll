; The first words of a call's frame, which `library.py` describes.
%Frame = type {ptr, ptr, i64, ptr, i64, i64, i64, i64}

