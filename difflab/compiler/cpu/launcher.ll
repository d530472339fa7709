; The launcher's loops. `launcher.py` explains them, and fills in the words in capitals.
;
; A task is (function, divisor, remainder or -1, first slot). A phase is (first task, last task + 1, is it split,
; and if it ends a loop: the loop's phases, the slot of its flag, and the flag's lanes). Such a phase is never split.
; A patch is (a slot, a number, which of the given words to add to that).
; `%sync` has, a line apart: the threads that have come, the parts done, the next environment, and each part's claims.
; After the threads that have come: the earliest stop, the least and the most nanoseconds that a thread has run, and
; how many threads there are. After the parts done: the places of the even and the odd rounds.
; After all those lines come the slots, whose constants are already there.
; A stop is one unsigned word: the substeps taken before it, from bit 33; its task, from bit 16; and the task's code.

define internal i64 @word(ptr %table, i64 %place) alwaysinline {
  %at = getelementptr i64, ptr %table, i64 %place
  %word = load i64, ptr %at
  ret i64 %word
}

; Whether a substep comes after the one in which some environment has stopped.
define internal i1 @is_past_stop(ptr %sync, i64 %taken) alwaysinline {
  %at = getelementptr i64, ptr %sync, i64 1
  %stop = load atomic i64, ptr %at monotonic, align 8
  %last = lshr i64 %stop, 33
  %is_past = icmp ugt i64 %taken, %last
  ret i1 %is_past
}

define internal void @tasks(
  ptr %plan, ptr %slots, ptr %sync, i64 %first, i64 %end, i64 %env, i64 %t, i64 %taken, i64 %part, i64 %parts,
  i64 %number
) alwaysinline {
start:
  %scaled = shl i64 %part, 16
  %scaled_end = add i64 %scaled, 65536
  %low = udiv i64 %scaled, %parts
  %high = udiv i64 %scaled_end, %parts
  %offset = call i64 @word(ptr %plan, i64 0)
  %table = getelementptr i64, ptr %plan, i64 %offset
  %short = trunc i64 %t to i32
  br label %test
test:
  %n = phi i64 [%first, %start], [%following, %next]
  %is_left = icmp slt i64 %n, %end
  br i1 %is_left, label %due, label %done
due:
  %row = getelementptr [4 x i64], ptr %table, i64 %n
  %long_divisor = call i64 @word(ptr %row, i64 1)
  %divisor = trunc i64 %long_divisor to i32
  %is_every = icmp eq i32 %divisor, 1
  br i1 %is_every, label %call, label %divide
divide:
  %quotient = udiv i32 %short, %divisor
  %rest = urem i32 %short, %divisor
  %long_rest = zext i32 %rest to i64
  %wanted = call i64 @word(ptr %row, i64 2)
  %is_any = icmp slt i64 %wanted, 0
  %is_now = icmp eq i64 %wanted, %long_rest
  %is_due = or i1 %is_any, %is_now
  br i1 %is_due, label %call, label %next
call:
  %step = phi i32 [%short, %due], [%quotient, %divide]
  %long_step = zext i32 %step to i64
  %function = load ptr, ptr %row
  %slot = call i64 @word(ptr %row, i64 3)
  %own = getelementptr i64, ptr %slots, i64 %slot
  %code = call i64 %function(ptr %own, i64 %env, i64 %t, i64 %long_step, i64 %number, i64 %low, i64 %high)
  %is_fault = icmp ne i64 %code, 0
  br i1 %is_fault, label %report, label %next
report:
  %when = shl i64 %taken, 33
  %who = shl i64 %n, 16
  %where = or i64 %when, %who
  %stop = or i64 %where, %code
  %earliest = getelementptr i64, ptr %sync, i64 1
  %before = atomicrmw umin ptr %earliest, i64 %stop monotonic
  br label %next
next:
  %following = add i64 %n, 1
  br label %test
done:
  ret void
}

define internal i64 @substep(ptr %plan, i64 %start, i64 %stop, i64 %count) alwaysinline {
  %flag = call i64 @word(ptr %plan, i64 6)
  %is_backwards = icmp ne i64 %flag, 0
  %up = add i64 %start, %count
  %last = sub i64 %stop, 1
  %down = sub i64 %last, %count
  %t = select i1 %is_backwards, i64 %down, i64 %up
  ret i64 %t
}

; How far to move after this phase: to the next, or back to the start of its loop if any lane's flag is set.
define internal i64 @move(ptr %row, ptr %slots, i64 %env) alwaysinline {
start:
  %length = call i64 @word(ptr %row, i64 3)
  %slot = call i64 @word(ptr %row, i64 4)
  %lanes = call i64 @word(ptr %row, i64 5)
  %own = getelementptr i64, ptr %slots, i64 %slot
  br label %test
test:
  %lane = phi i64 [0, %start], [%following, %look]
  %is_left = icmp slt i64 %lane, %lanes
  br i1 %is_left, label %look, label %on
look:
  %base = call i64 @word(ptr %own, i64 0)
  %stride = call i64 @word(ptr %own, i64 1)
  %offset = mul i64 %stride, %env
  %address = add i64 %base, %offset
  %flags = inttoptr i64 %address to ptr
  %at = getelementptr i32, ptr %flags, i64 %lane
  %flag = load i32, ptr %at
  %following = add i64 %lane, 1
  %is_clear = icmp eq i32 %flag, 0
  br i1 %is_clear, label %test, label %back
back:
  %move = sub i64 1, %length
  ret i64 %move
on:
  ret i64 1
}

; Waits for a counter to reach a goal, for at most so many polls. Returns what it last saw.
define internal i64 @await(ptr %counter, i64 %goal, i64 %patience) {
start:
  br label %look
look:
  %polls = phi i64 [0, %start], [%following, %pause], [%following, %rest]
  %seen = load atomic i64, ptr %counter acquire, align 8
  %following = add i64 %polls, 1
  %is_reached = icmp sge i64 %seen, %goal
  %is_late = icmp sge i64 %polls, %patience
  %ends = or i1 %is_reached, %is_late
  br i1 %ends, label %done, label %wait
wait:
  %is_long = icmp sgt i64 %polls, 2000
  br i1 %is_long, label %rest, label %pause
pause:
  PAUSE
  br label %look
rest:
  %ignored = call i32 @YIELD()
  br label %look
done:
  ret i64 %seen
}

define internal void @environments(ptr %plan, ptr %slots, ptr %sync, i64 %start, i64 %stop, i64 %me) {
begin:
  %offset = call i64 @word(ptr %plan, i64 2)
  %table = getelementptr i64, ptr %plan, i64 %offset
  %count = call i64 @word(ptr %plan, i64 3)
  %all = call i64 @word(ptr %plan, i64 4)
  %length = sub i64 %stop, %start
  %queue = getelementptr [LINE x i64], ptr %sync, i64 2
  br label %take
take:
  %env = atomicrmw add ptr %queue, i64 1 monotonic
  %is_left = icmp slt i64 %env, %all
  br i1 %is_left, label %test, label %drained
test:
  %n = phi i64 [0, %take], [%following, %stepped]
  %is_done = icmp sge i64 %n, %length
  %is_stopped = call i1 @is_past_stop(ptr %sync, i64 %n)
  %ends = or i1 %is_done, %is_stopped
  br i1 %ends, label %take, label %step
step:
  %t = call i64 @substep(ptr %plan, i64 %start, i64 %stop, i64 %n)
  br label %look
look:
  %phase = phi i64 [0, %step], [%next_phase, %work]
  %has_phase = icmp slt i64 %phase, %count
  br i1 %has_phase, label %work, label %stepped
work:
  %row = getelementptr [6 x i64], ptr %table, i64 %phase
  %first = call i64 @word(ptr %row, i64 0)
  %end = call i64 @word(ptr %row, i64 1)
  call void @tasks(
    ptr %plan, ptr %slots, ptr %sync, i64 %first, i64 %end, i64 %env, i64 %t, i64 %n, i64 0, i64 1, i64 %me
  )
  %move = call i64 @move(ptr %row, ptr %slots, i64 %env)
  %next_phase = add i64 %phase, %move
  br label %look
stepped:
  %following = add i64 %n, 1
  br label %test
drained:
  ret void
}

; Round r opens when r * parts parts are finished. Its place says which phase of which substep and environment it is.
; Whoever runs part 0 writes the next round's place. A thread so late that it reads a later one can claim no part.
define internal void @phases(ptr %plan, ptr %slots, ptr %sync, i64 %start, i64 %stop, i64 %me) {
begin:
  %offset = call i64 @word(ptr %plan, i64 2)
  %table = getelementptr i64, ptr %plan, i64 %offset
  %count = call i64 @word(ptr %plan, i64 3)
  %all = call i64 @word(ptr %plan, i64 4)
  %parts = call i64 @word(ptr %plan, i64 5)
  %length = sub i64 %stop, %start
  %each = mul i64 %length, %count
  %all_places = mul i64 %each, %all
  %finished = getelementptr [LINE x i64], ptr %sync, i64 1
  %threads = call i64 @word(ptr %sync, i64 4)
  %has_thread_per_part = icmp sge i64 %threads, %parts
  %polls_before_stealing = select i1 %has_thread_per_part, i64 50, i64 0
  br label %look
look:
  %progress = load atomic i64, ptr %finished acquire, align 8
  %round = udiv i64 %progress, %parts
  %places = getelementptr i64, ptr %finished, i64 1
  %parity = and i64 %round, 1
  %own_place = getelementptr i64, ptr %places, i64 %parity
  %place = load atomic i64, ptr %own_place monotonic, align 8
  %is_left = icmp slt i64 %place, %all_places
  br i1 %is_left, label %open, label %done
open:
  %env = udiv i64 %place, %each
  %within = urem i64 %place, %each
  %n = udiv i64 %within, %count
  %phase = urem i64 %within, %count
  %t = call i64 @substep(ptr %plan, i64 %start, i64 %stop, i64 %n)
  %row = getelementptr [6 x i64], ptr %table, i64 %phase
  %first = call i64 @word(ptr %row, i64 0)
  %end = call i64 @word(ptr %row, i64 1)
  %flag = call i64 @word(ptr %row, i64 2)
  %is_split = icmp ne i64 %flag, 0
  %shares = select i1 %is_split, i64 %parts, i64 1
  %next_round = add i64 %round, 1
  %goal = mul i64 %next_round, %parts
  br label %claim
claim:
  %k = phi i64 [0, %open], [%following, %more]
  %shifted = add i64 %me, %k
  %part = urem i64 %shifted, %parts
  %line = add i64 %part, 3
  %claims = getelementptr [LINE x i64], ptr %sync, i64 %line
  %claimed = load atomic i64, ptr %claims monotonic, align 8
  %is_free = icmp eq i64 %claimed, %round
  br i1 %is_free, label %try, label %next
try:
  %outcome = cmpxchg ptr %claims, i64 %round, i64 %next_round monotonic monotonic
  %is_mine = extractvalue {i64, i1} %outcome, 1
  br i1 %is_mine, label %work, label %next
work:
  %has_work = icmp slt i64 %part, %shares
  %last = select i1 %has_work, i64 %end, i64 %first
  call void @tasks(
    ptr %plan, ptr %slots, ptr %sync, i64 %first, i64 %last, i64 %env, i64 %t, i64 %n, i64 %part, i64 %shares,
    i64 %part
  )
  %leads = icmp eq i64 %part, 0
  br i1 %leads, label %lead, label %report
lead:
  %move = call i64 @move(ptr %row, ptr %slots, i64 %env)
  %moved = add i64 %place, %move
  %is_stopped = call i1 @is_past_stop(ptr %sync, i64 %n)
  %env_start = sub i64 %place, %within
  %next_env = add i64 %env_start, %each
  %next_place = select i1 %is_stopped, i64 %next_env, i64 %moved
  %other = xor i64 %parity, 1
  %other_place = getelementptr i64, ptr %places, i64 %other
  store atomic i64 %next_place, ptr %other_place monotonic, align 8
  br label %report
report:
  %before = atomicrmw add ptr %finished, i64 1 acq_rel
  br label %next
next:
  %following = add i64 %k, 1
  %is_first = icmp eq i64 %k, 0
  %is_last = icmp eq i64 %following, %parts
  %brief = select i1 %is_first, i64 %polls_before_stealing, i64 0
  %patience = select i1 %is_last, i64 FOREVER, i64 %brief
  %seen = call i64 @await(ptr %finished, i64 %goal, i64 %patience)
  %is_over = icmp sge i64 %seen, %goal
  br i1 %is_over, label %look, label %more
more:
  br label %claim
done:
  ret void
}

define internal void @patch(ptr %plan, ptr %slots, ptr %given) {
start:
  %offset = call i64 @word(ptr %plan, i64 7)
  %count = call i64 @word(ptr %plan, i64 8)
  %table = getelementptr i64, ptr %plan, i64 %offset
  br label %test
test:
  %n = phi i64 [0, %start], [%following, %add]
  %is_left = icmp slt i64 %n, %count
  br i1 %is_left, label %add, label %done
add:
  %row = getelementptr [3 x i64], ptr %table, i64 %n
  %place = call i64 @word(ptr %row, i64 0)
  %number = call i64 @word(ptr %row, i64 1)
  %which = call i64 @word(ptr %row, i64 2)
  %source = getelementptr i64, ptr %given, i64 %which
  %more = load i64, ptr %source, align 1
  %sum = add i64 %number, %more
  %slot = getelementptr i64, ptr %slots, i64 %place
  store i64 %sum, ptr %slot
  %following = add i64 %n, 1
  br label %test
done:
  ret void
}

; What each thread does. `%launch` has the plan, the counters, the slots, and the first and the last substep.
define internal void @work(ptr %launch) {
  %fields = load {ptr, ptr, ptr, i64, i64}, ptr %launch
  %plan = extractvalue {ptr, ptr, ptr, i64, i64} %fields, 0
  %sync = extractvalue {ptr, ptr, ptr, i64, i64} %fields, 1
  %slots = extractvalue {ptr, ptr, ptr, i64, i64} %fields, 2
  %start = extractvalue {ptr, ptr, ptr, i64, i64} %fields, 3
  %stop = extractvalue {ptr, ptr, ptr, i64, i64} %fields, 4
  %me = atomicrmw add ptr %sync, i64 1 monotonic
  %parts = call i64 @word(ptr %plan, i64 5)
  %is_split = icmp sgt i64 %parts, 1
  %way = select i1 %is_split, ptr @phases, ptr @environments
  call void %way(ptr %plan, ptr %slots, ptr %sync, i64 %start, i64 %stop, i64 %me)
  ret void
}

; For how many nanoseconds this thread has had a core.
define internal i64 @thread_time(ptr %plan) {
  %time = alloca {i64, i64}
  %address = call i64 @word(ptr %plan, i64 10)
  %clock_gettime = inttoptr i64 %address to ptr
  %ignored = call i32 %clock_gettime(i32 THREAD_CLOCK, ptr %time)
  %seconds = call i64 @word(ptr %time, i64 0)
  %rest = call i64 @word(ptr %time, i64 1)
  %scaled = mul i64 %seconds, 1000000000
  %total = add i64 %scaled, %rest
  ret i64 %total
}

define internal void @timed_work(ptr %launch) {
  %fields = load {ptr, ptr}, ptr %launch
  %plan = extractvalue {ptr, ptr} %fields, 0
  %sync = extractvalue {ptr, ptr} %fields, 1
  %before = call i64 @thread_time(ptr %plan)
  call void @work(ptr %launch)
  %after = call i64 @thread_time(ptr %plan)
  %taken = sub i64 %after, %before
  %least = getelementptr i64, ptr %sync, i64 2
  %most = getelementptr i64, ptr %sync, i64 3
  %old_least = atomicrmw umin ptr %least, i64 %taken monotonic
  %old_most = atomicrmw umax ptr %most, i64 %taken monotonic
  ret void
}

define internal void @reset(ptr %sync, i64 %lines, i64 %threads) {
start:
  br label %clear
clear:
  %line = phi i64 [0, %start], [%following, %clear]
  %at = getelementptr [LINE x i64], ptr %sync, i64 %line
  store <4 x i64> zeroinitializer, ptr %at, align 8
  %following = add i64 %line, 1
  %is_left = icmp slt i64 %following, %lines
  br i1 %is_left, label %clear, label %done
done:
  %minima = getelementptr i64, ptr %sync, i64 1
  store <2 x i64> <i64 -1, i64 -1>, ptr %minima, align 8
  %count = getelementptr i64, ptr %sync, i64 4
  store i64 %threads, ptr %count
  ret void
}

; Returns the earliest stop, or -1.
define i64 @run(ptr %plan, ptr %given, ptr %sync, i64 %start, i64 %stop, i64 %threads) nounwind {
begin:
  %launch = alloca {ptr, ptr, ptr, i64, i64}
  %parts = call i64 @word(ptr %plan, i64 5)
  %lines = add i64 %parts, 3
  %slots = getelementptr [LINE x i64], ptr %sync, i64 %lines
  call void @patch(ptr %plan, ptr %slots, ptr %given)
  call void @reset(ptr %sync, i64 %lines, i64 %threads)
  %one = insertvalue {ptr, ptr, ptr, i64, i64} poison, ptr %plan, 0
  %two = insertvalue {ptr, ptr, ptr, i64, i64} %one, ptr %sync, 1
  %three = insertvalue {ptr, ptr, ptr, i64, i64} %two, ptr %slots, 2
  %four = insertvalue {ptr, ptr, ptr, i64, i64} %three, i64 %start, 3
  %fields = insertvalue {ptr, ptr, ptr, i64, i64} %four, i64 %stop, 4
  store {ptr, ptr, ptr, i64, i64} %fields, ptr %launch
  %is_alone = icmp eq i64 %threads, 1
  br i1 %is_alone, label %alone, label %together
alone:
  call void @work(ptr %launch)
  br label %done
together:
  %address = call i64 @word(ptr %plan, i64 9)
  %parallel = inttoptr i64 %address to ptr
  %team = trunc i64 %threads to i32
  call void %parallel(ptr @timed_work, ptr %launch, i32 %team, i32 0)
  br label %done
done:
  %found = call i64 @word(ptr %sync, i64 1)
  ret i64 %found
}

declare i32 @YIELD()
