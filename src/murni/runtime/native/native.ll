; The native half of the runtime: the entry from Python, calls back into it, and the thread pool.
; Names after a dollar sign are filled in by library.py, which also describes the frame.

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_DecRef(ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
$pause_declaration

%Frame = type {ptr, ptr, i64, ptr, i64, i64, i64, i64}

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
  %caller = call i64 @pthread_self()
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

; Says whether the call must stop. Any thread may ask, and the one that made the call polls now and then.
define i32 @murni_interrupted(ptr %frame) nounwind {
start:
  %stopped.at = getelementptr %Frame, ptr %frame, i64 0, i32 7
  %stopped = load atomic i32, ptr %stopped.at monotonic, align 8
  %going = icmp eq i32 %stopped, 0
  %caller.at = getelementptr %Frame, ptr %frame, i64 0, i32 5
  %caller = load i64, ptr %caller.at
  %thread = call i64 @pthread_self()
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

; Each thread has a queue: one word that holds its next task (low half) and its end (high half). It takes its own
; tasks first, so that it meets the same rows in kernel after kernel, and then the others'. Nobody waits for a
; thread that has not started a task, so a busy machine slows a kernel only in proportion.
@murni_threads = global i64 1, align 128
@murni_sleepers = global i64 0, align 128
@murni_busy = global i64 0, align 128
@murni_mutex = global [128 x i8] zeroinitializer, align 128
@murni_wake = global [128 x i8] zeroinitializer, align 128
@murni_queues = global [$max_threads x [16 x i64]] zeroinitializer, align 128
@job = internal global {ptr, ptr} zeroinitializer, align 128
@finished = internal global [16 x i64] zeroinitializer, align 128

define internal i1 @has_task(i64 %word) nounwind {
  %next = and i64 %word, 4294967295
  %end = lshr i64 %word, 32
  %result = icmp ult i64 %next, %end
  ret i1 %result
}

define internal void @run_task(ptr %function, ptr %frame, i64 %task, i64 %thread) nounwind {
  %space.at = getelementptr i64, ptr %frame, i64 3
  %space = load {ptr, i64}, ptr %space.at
  %base = extractvalue {ptr, i64} %space, 0
  %size = extractvalue {ptr, i64} %space, 1
  %offset = mul i64 %size, %thread
  %scratch = getelementptr i8, ptr %base, i64 %offset
  call void %function(ptr %frame, i64 %task, ptr %scratch)
  ret void
}

; Runs tasks until every queue is empty, and returns how many.
define internal i64 @work(i64 %thread) nounwind {
start:
  %threads = load atomic i64, ptr @murni_threads monotonic, align 8
  br label %look
look:
  %step = phi i64 [0, %start], [%step, %run], [%following, %move]
  %count = phi i64 [0, %start], [%counted, %run], [%count, %move]
  %sum = add i64 %thread, %step
  %owner = urem i64 %sum, %threads
  %queue = getelementptr [16 x i64], ptr @murni_queues, i64 %owner
  %seen = load atomic i64, ptr %queue monotonic, align 8
  %promising = call i1 @has_task(i64 %seen)
  br i1 %promising, label %claim, label %move
claim:
  %word = atomicrmw add ptr %queue, i64 1 acquire
  %claimed = call i1 @has_task(i64 %word)
  br i1 %claimed, label %run, label %move
run:
  ; The job cannot end, and so cannot change, before this task is counted.
  %current = load {ptr, ptr}, ptr @job
  %function = extractvalue {ptr, ptr} %current, 0
  %frame = extractvalue {ptr, ptr} %current, 1
  %task = and i64 %word, 4294967295
  call void @run_task(ptr %function, ptr %frame, i64 %task, i64 %thread)
  %counted = add i64 %count, 1
  br label %look
move:
  %following = add i64 %step, 1
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %look, label %done
done:
  ret i64 %count
}

; One turn of a spin. Now and then it offers the core to whoever else wants it.
define internal void @relax(i64 %turn) nounwind {
  $pause
  %phase = and i64 %turn, 255
  %due = icmp eq i64 %phase, 255
  br i1 %due, label %offer, label %done
offer:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

define ptr @murni_worker(i64 %thread) nounwind {
start:
  %queue = getelementptr [16 x i64], ptr @murni_queues, i64 %thread
  br label %spin
spin:
  %turn = phi i64 [0, %start], [%following, %idle], [0, %serve], [0, %awake]
  %word = load atomic i64, ptr %queue monotonic, align 8
  %ready = call i1 @has_task(i64 %word)
  br i1 %ready, label %serve, label %idle
serve:
  %count = call i64 @work(i64 %thread)
  atomicrmw add ptr @finished, i64 %count release
  br label %spin
idle:
  call void @relax(i64 %turn)
  %following = add i64 %turn, 1
  %patient = icmp ult i64 %following, $spins
  br i1 %patient, label %spin, label %retire
retire:
  call i32 @pthread_mutex_lock(ptr @murni_mutex)
  atomicrmw add ptr @murni_sleepers, i64 1 seq_cst
  %late = load atomic i64, ptr %queue seq_cst, align 8
  %arrived = call i1 @has_task(i64 %late)
  br i1 %arrived, label %awake, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr @murni_wake, ptr @murni_mutex)
  br label %awake
awake:
  atomicrmw sub ptr @murni_sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @murni_mutex)
  br label %spin
}

; Runs function(frame, task, scratch) for every task. If another call holds the pool, this thread runs them all.
; Nonzero if the call was interrupted meanwhile.
define i32 @murni_parallel(ptr %function, ptr %frame, i64 %tasks) nounwind {
start:
  %threads = load atomic i64, ptr @murni_threads monotonic, align 8
  %least = call i64 @llvm.umin.i64(i64 %threads, i64 %tasks)
  %several = icmp ugt i64 %least, 1
  br i1 %several, label %try, label %alone
try:
  %was_busy = atomicrmw xchg ptr @murni_busy, i64 1 acquire
  %free = icmp eq i64 %was_busy, 0
  br i1 %free, label %publish, label %alone
alone:
  %task = phi i64 [0, %start], [0, %try], [%next_task, %alone]
  call void @run_task(ptr %function, ptr %frame, i64 %task, i64 0)
  %next_task = add i64 %task, 1
  %unfinished = icmp ult i64 %next_task, %tasks
  br i1 %unfinished, label %alone, label %done
publish:
  %j1 = insertvalue {ptr, ptr} poison, ptr %function, 0
  %j2 = insertvalue {ptr, ptr} %j1, ptr %frame, 1
  store {ptr, ptr} %j2, ptr @job
  %before = load atomic i64, ptr @finished monotonic, align 8
  br label %deal
deal:
  %thread = phi i64 [0, %publish], [%next_thread, %deal]
  %first = phi i64 [0, %publish], [%end, %deal]
  %next_thread = add i64 %thread, 1
  %share = mul i64 %next_thread, %tasks
  %end = udiv i64 %share, %least
  %high = shl i64 %end, 32
  %word = or i64 %high, %first
  %queue = getelementptr [16 x i64], ptr @murni_queues, i64 %thread
  store atomic i64 %word, ptr %queue release, align 8
  %undealt = icmp ult i64 %next_thread, %least
  br i1 %undealt, label %deal, label %rouse
rouse:
  fence seq_cst
  %sleepers = load atomic i64, ptr @murni_sleepers monotonic, align 8
  %asleep = icmp ne i64 %sleepers, 0
  br i1 %asleep, label %wake, label %help
wake:
  call i32 @pthread_mutex_lock(ptr @murni_mutex)
  call i32 @pthread_cond_broadcast(ptr @murni_wake)
  call i32 @pthread_mutex_unlock(ptr @murni_mutex)
  br label %help
help:
  %own = call i64 @work(i64 0)
  %others = sub i64 %tasks, %own
  %goal = add i64 %before, %others
  br label %wait
wait:
  %turn = phi i64 [0, %help], [%following, %pause], [%following, %look]
  %reached = load atomic i64, ptr @finished acquire, align 8
  %complete = icmp eq i64 %reached, %goal
  br i1 %complete, label %release, label %pause
pause:
  call void @relax(i64 %turn)
  %following = add i64 %turn, 1
  %long = icmp ugt i64 %turn, $spins
  br i1 %long, label %look, label %wait
look:
  call i32 @murni_interrupted(ptr %frame)
  br label %wait
release:
  store atomic i64 0, ptr @murni_busy release, align 8
  br label %done
done:
  %stopped.at = getelementptr %Frame, ptr %frame, i64 0, i32 7
  %stopped = load atomic i32, ptr %stopped.at monotonic, align 8
  ret i32 %stopped
}
