; Returns the sum of (x[i] - centre), or of its squares, in double precision.
define internal double @sum(ptr %x, i64 %length, double %centre, i1 %squares) {
entry:
  br label %body
body:
  %i = phi i64 [ 0, %entry ], [ %next, %body ]
  %before = phi double [ 0.0, %entry ], [ %after, %body ]
  %place = getelementptr float, ptr %x, i64 %i
  %value = load float, ptr %place
  %wide = fpext float %value to double
  %distance = fsub double %wide, %centre
  %square = fmul double %distance, %distance
  %term = select i1 %squares, double %square, double %distance
  %after = fadd reassoc double %before, %term
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %length
  br i1 %more, label %body, label %done
done:
  ret double %after
}

define internal void @put(ptr %results, i64 %row, double %value) {
  %place = getelementptr float, ptr %results, i64 %row
  %narrow = fptrunc double %value to float
  store float %narrow, ptr %place
  ret void
}

; The CPU backend calls a kernel once for each worker, with that worker's run of rows.
define void @rows(i64 %begin, i64 %end, ptr %x, ptr %means, ptr %variances, i64 %length, double %divisor) {
entry:
  %count = sitofp i64 %length to double
  br label %test
test:
  %row = phi i64 [ %begin, %entry ], [ %next, %body ]
  %more = icmp slt i64 %row, %end
  br i1 %more, label %body, label %done
body:
  %first = mul i64 %row, %length
  %values = getelementptr float, ptr %x, i64 %first
  %total = call double @sum(ptr %values, i64 %length, double 0.0, i1 false)
  %mean = fdiv double %total, %count
  %squares = call double @sum(ptr %values, i64 %length, double %mean, i1 true)
  %variance = fdiv double %squares, %divisor
  call void @put(ptr %means, i64 %row, double %mean)
  call void @put(ptr %variances, i64 %row, double %variance)
  %next = add i64 %row, 1
  br label %test
done:
  ret void
}
