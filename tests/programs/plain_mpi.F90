! Plain MPI programs on 3 ranks, for the binding that -DMPIF_H, -DUSE_MPI or -DUSE_MPI_F08 chooses.
!
! A "case" comment gives the right verdict, as in plain_mpi.c. A line that ends in a "here" comment
! must be in each culprit's stack. The program is linked with extension.c.
#ifdef USE_MPI_F08
#define HANDLE(kind) type(kind)
#else
#define HANDLE(kind) integer
#endif

module cases
  use, intrinsic :: iso_c_binding
#if defined(USE_MPI_F08)
  use mpi_f08
#elif defined(USE_MPI)
  use mpi
#endif
  implicit none
#ifdef MPIF_H
  include 'mpif.h'
#endif
  integer, parameter :: large = 2**18
  integer :: rank, left, right, error
  double precision :: values(large) = 0, others(large) = 0

  interface
    integer(c_intptr_t) function c_world() bind(c, name="world")
      import
    end function
    integer(c_intptr_t) function c_exchange(comm) bind(c, name="exchange")
      import
      integer(c_intptr_t), value :: comm
    end function
    integer(c_intptr_t) function c_sum(comm) bind(c, name="sum")
      import
      integer(c_intptr_t), value :: comm
    end function
  end interface

contains

  subroutine reduce()
    call MPI_Allreduce(MPI_IN_PLACE, values, 500, MPI_REAL8, MPI_SUM, MPI_COMM_WORLD, error)
  end subroutine

  ! A few healthy steps. It is true on that rank alone.
  logical function is_at_fault(culprit)
    integer :: culprit, step
    do step = 1, 3
      call reduce()
    end do
    is_at_fault = rank == culprit
  end function

  subroutine blocked() ! case: stalled 2 allreduce
    if (is_at_fault(2)) call sleep(600) ! here
    call reduce()
  end subroutine

  subroutine late_before_init() ! case: stalled 1 init
    character(8) :: launched_as
    call get_environment_variable("OMPI_COMM_WORLD_RANK", launched_as)
    if (launched_as == "") call get_environment_variable("PMI_RANK", launched_as)
    if (launched_as == "1") call sleep(600) ! here
  end subroutine

  subroutine all_differ_in_type() ! case: mismatch 0,1,2 bcast
    HANDLE(MPI_Datatype) :: types(0:2)
    integer :: counts(0:2) = [16, 16, 8]
    types = [MPI_INTEGER, MPI_REAL, MPI_REAL8]
    call MPI_Bcast(values, 16, MPI_INTEGER, 0, MPI_COMM_WORLD, error)
    call MPI_Bcast(values, counts(rank), types(rank), 0, MPI_COMM_WORLD, error) ! here
  end subroutine

  subroutine skips_a_collective() ! case: mismatch 1 allreduce
    if (.not. is_at_fault(1)) call reduce()
    call MPI_Barrier(MPI_COMM_WORLD, error) ! here
  end subroutine

  subroutine everyone_receives_first() ! case: deadlock 0,1,2 irecv
    HANDLE(MPI_Request) :: requests(1)
    call MPI_Irecv(values, 1, MPI_REAL8, left, 0, MPI_COMM_WORLD, requests(1), error)
    call MPI_Waitall(1, requests, MPI_STATUSES_IGNORE, error) ! here
  end subroutine

  subroutine segfault() ! case: crashed 2 -
    integer, pointer, volatile :: nowhere => null()
    if (is_at_fault(2)) nowhere = 1 ! here
    call reduce()
  end subroutine

  subroutine calls_mpi_abort() ! case: crashed 1 -
    if (is_at_fault(1)) call MPI_Abort(MPI_COMM_WORLD, 7, error) ! here
    call reduce()
  end subroutine

  subroutine stops() ! case: exited 2 allreduce
    if (is_at_fault(2)) stop ! here
    call reduce()
  end subroutine

  subroutine stops_with_an_error() ! case: exited 1 -
    if (is_at_fault(1)) error stop 3 ! here
    call reduce()
  end subroutine

  subroutine opens_a_missing_file() ! case: exited 0 -
    if (is_at_fault(0)) open(11, file="missing", status="old") ! here
    call reduce()
  end subroutine

  ! extension.c has the same calls in C.
  subroutine exchange()
    HANDLE(MPI_Comm) :: copy, grouped
    HANDLE(MPI_Group) :: group
    HANDLE(MPI_Win) :: win
    HANDLE(MPI_File) :: file
#ifdef MPIF_H
    integer(MPI_ADDRESS_KIND) :: memory
#else
    type(c_ptr) :: memory
#endif
    integer(MPI_OFFSET_KIND) :: offset = 0
    integer :: numbers(2000) = 1, mode = MPI_MODE_CREATE + MPI_MODE_RDWR
    call MPI_Bcast(values, 6, MPI_DOUBLE_PRECISION, 1, MPI_COMM_WORLD, error)
    call MPI_Reduce(values, others, 6, MPI_REAL8, MPI_MAX, 0, MPI_COMM_WORLD, error)
    call MPI_Allgather(MPI_IN_PLACE, 0, MPI_INTEGER, others, 2, MPI_REAL8, MPI_COMM_WORLD, error)
    call MPI_Reduce_scatter(values, others, [2, 2, 2], MPI_REAL8, MPI_SUM, MPI_COMM_WORLD, error)
    call MPI_Reduce_scatter_block(values, others, 2, MPI_REAL8, MPI_SUM, MPI_COMM_WORLD, error)
    call MPI_Comm_dup(MPI_COMM_WORLD, copy, error)
    call MPI_Comm_group(copy, group, error)
    call MPI_Comm_create_group(copy, group, 0, grouped, error)
    call MPI_Win_allocate(8_MPI_ADDRESS_KIND, 1, MPI_INFO_NULL, grouped, memory, win, error)
    call MPI_Win_fence(0, win, error)
    call MPI_Win_free(win, error)
    call MPI_File_open(grouped, "field.bin", mode, MPI_INFO_NULL, file, error)
    call MPI_File_write_at_all(file, offset, values, 6, MPI_REAL8, MPI_STATUS_IGNORE, error)
    call MPI_File_close(file, error)
    call MPI_Comm_free(copy, error)
    call MPI_Allreduce(MPI_IN_PLACE, numbers, 2000, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  end subroutine

  subroutine pass_a_message()
    HANDLE(MPI_Request) :: requests(2)
    logical :: done
    values(1) = rank
    call MPI_Irecv(others, 1, MPI_REAL8, left, 5, MPI_COMM_WORLD, requests(1), error)
    call MPI_Isend(values, 1, MPI_REAL8, right, 5, MPI_COMM_WORLD, requests(2), error)
    done = .false.
    do while (rank == 1 .and. .not. done)
      call MPI_Test(requests(1), done, MPI_STATUS_IGNORE, error)
    end do
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, error)
    if (others(1) /= left) error stop
  end subroutine

  subroutine each_rank_takes_a_turn_in_c() ! case: healthy
    integer :: turn
    integer(c_intptr_t) :: unused
    do turn = 0, 2
      if (rank == turn) unused = c_exchange(c_world())
      if (rank == turn) unused = c_sum(c_world())
      if (rank /= turn) call exchange()
      call pass_a_message()
    end do
  end subroutine
end module

program plain_mpi
  use cases
  character(64) :: name
  call get_command_argument(1, name)
  if (name == "late_before_init") call late_before_init()
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  left = mod(rank + 2, 3)
  right = mod(rank + 1, 3)
  if (name == "blocked") call blocked()
  if (name == "all_differ_in_type") call all_differ_in_type()
  if (name == "skips_a_collective") call skips_a_collective()
  if (name == "everyone_receives_first") call everyone_receives_first()
  if (name == "segfault") call segfault()
  if (name == "calls_mpi_abort") call calls_mpi_abort()
  if (name == "stops") call stops()
  if (name == "stops_with_an_error") call stops_with_an_error()
  if (name == "opens_a_missing_file") call opens_a_missing_file()
  if (name == "each_rank_takes_a_turn_in_c") call each_rank_takes_a_turn_in_c()
  call MPI_Finalize(error)
end program
