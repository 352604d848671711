; Linked beside a kernel, this sends its parallel loops to an OpenMP runtime's threads.
;
; TVM's code starts them through the pointer below, which each library has for its loader to fill.
; Neither Python nor TVM's IR can supply the function: it runs without the GIL, and calls a pointer.

%Job = type { ptr, ptr, i32 }  ; the loop, its closure, and whether any thread failed
%Group = type { ptr, i32 }     ; TVMParallelGroupEnv, with no barrier: our schedules use none
%Argument = type { i64, ptr }  ; TVMFFIAny

@__TVMBackendParallelLaunch = weak global ptr null
@GOMP_parallel.address = internal global ptr null
@omp_get_thread_num.address = internal global ptr null
@omp_get_num_threads.address = internal global ptr null
@error.kind = private constant [13 x i8] c"RuntimeError\00"
@error.message = private constant [25 x i8] c"a kernel's thread failed\00"

declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

define internal void @take_share(ptr %job) {
  %group = alloca %Group
  %get_index = load ptr, ptr @omp_get_thread_num.address
  %get_count = load ptr, ptr @omp_get_num_threads.address
  %index = call i32 %get_index()
  %count = call i32 %get_count()
  %members = insertvalue %Group zeroinitializer, i32 %count, 1
  store %Group %members, ptr %group
  %closure.field = getelementptr %Job, ptr %job, i32 0, i32 1
  %loop = load ptr, ptr %job
  %closure = load ptr, ptr %closure.field
  %status = call i32 %loop(i32 %index, ptr %group, ptr %closure)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %note, label %done
note:
  %status.field = getelementptr %Job, ptr %job, i32 0, i32 2
  store atomic i32 -1, ptr %status.field monotonic, align 4
  br label %done
done:
  ret void
}

define internal i32 @launch(ptr %loop, ptr %closure, i32 %tasks) {
  %job = alloca %Job
  %with_loop = insertvalue %Job zeroinitializer, ptr %loop, 0
  %with_closure = insertvalue %Job %with_loop, ptr %closure, 1
  store %Job %with_closure, ptr %job
  %parallel = load ptr, ptr @GOMP_parallel.address
  call void %parallel(ptr @take_share, ptr %job, i32 %tasks, i32 0)
  %status.field = getelementptr %Job, ptr %job, i32 0, i32 2
  %status = load i32, ptr %status.field
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %raise, label %done
raise:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @error.kind, ptr @error.message)
  br label %done
done:
  ret i32 %status
}

; use_openmp(GOMP_parallel, omp_get_thread_num, omp_get_num_threads)
define i32 @__tvm_ffi_use_openmp(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %first.field = getelementptr %Argument, ptr %arguments, i32 0, i32 1
  %second.field = getelementptr %Argument, ptr %arguments, i32 1, i32 1
  %third.field = getelementptr %Argument, ptr %arguments, i32 2, i32 1
  %first = load ptr, ptr %first.field
  %second = load ptr, ptr %second.field
  %third = load ptr, ptr %third.field
  store ptr %first, ptr @GOMP_parallel.address
  store ptr %second, ptr @omp_get_thread_num.address
  store ptr %third, ptr @omp_get_num_threads.address
  store ptr @launch, ptr @__TVMBackendParallelLaunch
  ret i32 0
}
