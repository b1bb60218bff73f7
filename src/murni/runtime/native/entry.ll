; The entry from Python into compiled code, and calls back into Python.
; Names after a dollar sign are filled in by library.py, which also describes the frame.

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_DecRef(ptr)

@two_integers = private constant [3 x i8] c"LL\00"
@murni_array_type = global ptr null

; Takes a tuple of (header, host function, arrays...). The header is an int64 array of: the program's address,
; its frame size, whether to release the GIL, the offset of the scratch space in the arena, and its size per thread.
; Returns 0, or 1 with a Python exception set, or 2 if some array is not a contiguous, aligned NumPy array.
define i32 @murni_enter(ptr %tuple) nounwind {
start:
  %length.at = getelementptr i8, ptr %tuple, i64 $object_size
  %length = load i64, ptr %length.at
  %items = getelementptr i8, ptr %tuple, i64 $tuple_items
  %header.array = load ptr, ptr %items
  %header.at = getelementptr i8, ptr %header.array, i64 $object_size
  %header.data = load ptr, ptr %header.at
  %header = load [5 x i64], ptr %header.data
  %slots = extractvalue [5 x i64] %header, 1
  %frame = alloca i64, i64 %slots, align 64
  %buffers = getelementptr ptr, ptr %frame, i64 $first_buffer_less_two
  %array_type = load ptr, ptr @murni_array_type
  br label %next
next:
  %i = phi i64 [2, %start], [%following, %accept]
  %item.at = getelementptr ptr, ptr %items, i64 %i
  %item = load ptr, ptr %item.at
  %type.at = getelementptr i8, ptr %item, i64 $object_type
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %inspect, label %refuse
inspect:
  %flags.at = getelementptr i8, ptr %item, i64 $array_flags
  %flags = load i32, ptr %flags.at
  %wanted = and i32 %flags, $usable_flags
  %usable = icmp eq i32 %wanted, $usable_flags
  br i1 %usable, label %accept, label %refuse
accept:
  %data.at = getelementptr i8, ptr %item, i64 $object_size
  %data = load ptr, ptr %data.at
  %slot = getelementptr ptr, ptr %buffers, i64 %i
  store ptr %data, ptr %slot
  %following = add i64 %i, 1
  %more = icmp slt i64 %following, %length
  br i1 %more, label %next, label %prepare
prepare:
  %host.item = getelementptr ptr, ptr %items, i64 1
  %host = load ptr, ptr %host.item
  %scratch.offset = extractvalue [5 x i64] %header, 3
  %scratch = getelementptr i8, ptr %data, i64 %scratch.offset
  %scratch.size = extractvalue [5 x i64] %header, 4
  %f1 = insertvalue %Frame zeroinitializer, ptr %host, 1
  %f2 = insertvalue %Frame %f1, ptr %scratch, 3
  %f3 = insertvalue %Frame %f2, i64 %scratch.size, 4
  %caller = call i64 @thread_identity()
  %f4 = insertvalue %Frame %f3, i64 %caller, 5
  store %Frame %f4, ptr %frame
  %release = extractvalue [5 x i64] %header, 2
  %long = icmp ne i64 %release, 0
  call void @release_gil(ptr %frame, i1 %long)
  %program.address = extractvalue [5 x i64] %header, 0
  %program = inttoptr i64 %program.address to ptr
  %status = call i32 %program(ptr %frame)
  call i1 @take_gil(ptr %frame)
  ret i32 %status
refuse:
  ret i32 2
}

define internal void @release_gil(ptr %frame, i1 %wanted) nounwind {
  br i1 %wanted, label %release, label %done
release:
  %state = call ptr @PyEval_SaveThread()
  store ptr %state, ptr %frame
  br label %done
done:
  ret void
}

; Says whether the GIL had been released.
define internal i1 @take_gil(ptr %frame) nounwind {
  %state = load ptr, ptr %frame
  %released = icmp ne ptr %state, null
  br i1 %released, label %take, label %done
take:
  call void @PyEval_RestoreThread(ptr %state)
  br label %done
done:
  ret i1 %released
}

; Runs a little Python, which handles pending signals and, on other threads, hears of them. Nonzero if that raised.
define i32 @murni_poll(ptr %frame) nounwind {
  %spent = getelementptr i64, ptr %frame, i64 2
  store i64 0, ptr %spent
  %status = call i32 @murni_host(ptr %frame, i64 -1, ptr null)
  ret i32 %status
}

; Says whether the call must stop. Any thread may ask, the pool included, and the one that made the call polls now and then.
define i32 @murni_interrupted(ptr %frame) nounwind {
start:
  %stopped.at = getelementptr %Frame, ptr %frame, i64 0, i32 7
  %stopped = load atomic i32, ptr %stopped.at monotonic, align 8
  %going = icmp eq i32 %stopped, 0
  %caller.at = getelementptr %Frame, ptr %frame, i64 0, i32 5
  %caller = load i64, ptr %caller.at
  %thread = call i64 @thread_identity()
  %mine = icmp eq i64 %caller, %thread
  %may_poll = and i1 %going, %mine
  br i1 %may_poll, label %time, label %done
time:
  %next.at = getelementptr %Frame, ptr %frame, i64 0, i32 6
  %next = load i64, ptr %next.at
  %now = call i64 @nanoseconds()
  %due = icmp sge i64 %now, %next
  br i1 %due, label %wind, label %done
wind:
  %later = add i64 %now, $poll_nanoseconds
  store i64 %later, ptr %next.at
  %first = icmp eq i64 %next, 0
  br i1 %first, label %done, label %poll
poll:
  %status = call i32 @murni_poll(ptr %frame)
  store atomic i32 %status, ptr %stopped.at monotonic, align 8
  ret i32 %status
done:
  ret i32 %stopped
}

; Calls host(number, addresses). Nonzero if it raised.
define i32 @murni_host(ptr %frame, i64 %number, ptr %addresses) nounwind {
  %released = call i1 @take_gil(ptr %frame)
  %host.at = getelementptr ptr, ptr %frame, i64 1
  %host = load ptr, ptr %host.at
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %host, ptr @two_integers, i64 %number, ptr %addresses)
  call void @Py_DecRef(ptr %result)
  call void @release_gil(ptr %frame, i1 %released)
  %failed = icmp eq ptr %result, null
  %status = zext i1 %failed to i32
  ret i32 %status
}


; The clock that `murni.profile` reads.
define i64 @murni_nanoseconds() nounwind {
  %now = call i64 @nanoseconds()
  ret i64 %now
}
