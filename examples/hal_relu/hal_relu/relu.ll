; The CPU backend calls a kernel once for each worker, with that worker's run of items.
define void @relu(i64 %begin, i64 %end, ptr %x, ptr %y) {
entry:
  br label %test
test:
  %i = phi i64 [ %begin, %entry ], [ %next, %body ]
  %more = icmp slt i64 %i, %end
  br i1 %more, label %body, label %done
body:
  %source = getelementptr float, ptr %x, i64 %i
  %value = load float, ptr %source
  ; False for NaN, which must pass through.
  %negative = fcmp olt float %value, 0.0
  %result = select i1 %negative, float 0.0, float %value
  %target = getelementptr float, ptr %y, i64 %i
  store float %result, ptr %target
  %next = add i64 %i, 1
  br label %test
done:
  ret void
}
