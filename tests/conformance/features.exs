# Records what BEAM does in the programs of test_features.py, which has the same ones under the same names.
#
#     elixir features.exs > features.json

:logger.set_primary_config(:level, :none)

defmodule Log do
  def note(what), do: Agent.update(__MODULE__, &[to_string(what) | &1])
  def take, do: Agent.get_and_update(__MODULE__, &{Enum.reverse(&1), []})
end

# Runs the functions that it is given as its callbacks.
defmodule Puppet do
  use GenServer
  def start(init \\ fn -> {:ok, nil} end), do: elem(GenServer.start(__MODULE__, init), 1)
  def start_link(init), do: GenServer.start_link(__MODULE__, init)
  def init(action), do: action.()
  def handle_call(action, from, state), do: action.(from, state)
  def handle_cast(action, state), do: action.(state)
  def handle_continue(action, state), do: action.(state)
  def handle_info(:timeout, state), do: state.()
  def terminate(reason, _), do: Log.note("terminate #{Show.reason(reason)}")
end

defmodule Show do
  def reason({%RuntimeError{}, _}), do: "error"
  def reason({reason, {_, _, _}}), do: reason(reason)
  def reason(reason), do: to_string(reason)

  def outcome(work) do
    to_string(work.())
  catch
    :exit, why -> "exit #{reason(why)}"
  end

  def task(nil), do: "running"
  def task({:ok, value}), do: "ok #{value}"
  def task({:exit, why}), do: "exit #{reason(why)}"
end

defmodule Door do
  @behaviour :gen_statem
  def callback_mode, do: :state_functions
  def init(ms), do: {:ok, :locked, ms}

  def locked(_, {:code, "1234"}, ms) do
    Log.note("open")
    {:next_state, :open, ms, [{:state_timeout, ms, :state_timeout}]}
  end

  def locked(_, {:pass, _}, _), do: {:keep_state_and_data, [:postpone]}

  def locked(_, _, _) do
    Log.note("still locked")
    :keep_state_and_data
  end

  def open(type, {:pass, who}, _) do
    Log.note("#{who} passes")
    {:keep_state_and_data, for({:call, from} <- [type], do: {:reply, from, "through"})}
  end

  def open(_, {:code, _}, _), do: {:keep_state_and_data, [:postpone]}

  def open(_, what, ms) do
    Log.note("locked by #{what}")
    {:next_state, :locked, ms}
  end
end

defmodule Programs do
  import Log, only: [note: 1]
  import Process, only: [sleep: 1]

  defp noting(what), do: fn state -> note(what); {:noreply, state} end
  defp tasks, do: elem(Task.Supervisor.start_link(), 1)
  defp keep_caller, do: fn from, _ -> {:noreply, from} end

  defp fails_after_first_start(id) do
    starts = :counters.new(1, [])

    init = fn ->
      :counters.add(starts, 1, 1)
      if :counters.get(starts, 1) == 1, do: {:ok, nil}, else: (sleep(100); {:stop, :down})
    end

    %{id: id, start: {Puppet, :start_link, [init]}}
  end

  def continue_runs_before_a_message_sent_in_init do
    Puppet.start(fn ->
      GenServer.cast(self(), noting("message"))
      {:ok, nil, {:continue, fn _ -> sleep(100); note("first"); {:noreply, nil, {:continue, noting("second")}} end}}
    end)

    note("started")
    sleep(300)
  end

  def continue_runs_after_the_reply_and_before_the_queue do
    pid = Puppet.start()

    note(GenServer.call(pid, fn _, _ ->
      GenServer.cast(self(), noting("message"))
      {:reply, "reply", nil, {:continue, fn _ -> sleep(100); noting("continued").(nil) end}}
    end))

    sleep(300)
  end

  def a_failed_continue_crashes do
    pid = Puppet.start(fn -> {:ok, nil, {:continue, fn _ -> sleep(100); raise "no" end}} end)
    note(Show.outcome(fn -> GenServer.call(pid, fn _, _ -> {:reply, "answered", nil} end) end))
  end

  def a_reply_comes_from_a_later_handler_and_only_once do
    {server, client} = {Puppet.start(), Puppet.start()}

    GenServer.cast(client, fn _ ->
      keep = fn {pid, _} = from, _ -> note(pid == client); {:noreply, from} end
      noting(GenServer.call(server, keep)).(nil)
    end)

    sleep(100)
    note(GenServer.call(server, fn _, from -> {:reply, "free meanwhile", from} end))
    GenServer.cast(server, fn from -> for n <- ["first", "second"], do: GenServer.reply(from, n); {:noreply, nil} end)
    sleep(100)
  end

  def a_reply_that_is_owed_fails_when_the_server_dies do
    server = Puppet.start()
    spawn(fn -> sleep(100); Process.exit(server, :kill) end)
    note(Show.outcome(fn -> GenServer.call(server, keep_caller()) end))
  end

  def a_late_reply_harms_nobody do
    server = Puppet.start()
    note(Show.outcome(fn -> GenServer.call(server, keep_caller(), 100) end))
    note(GenServer.call(server, fn _, from -> GenServer.reply(from, "late"); {:reply, "alive", nil} end))
  end

  def each_message_puts_off_the_idle_timeout do
    pid = Puppet.start(fn -> {:ok, fn -> note("idle"); {:stop, :normal, nil} end, 600} end)

    for n <- 1..3 do
      sleep(300)
      GenServer.cast(pid, fn state -> note(n); {:noreply, state, 600} end)
    end

    sleep(300)
    GenServer.cast(pid, fn state -> sleep(900); note("slow"); {:noreply, state, 600} end)
    sleep(1200)
    note("not yet")
    sleep(600)
  end

  def members_leave_a_group_when_they_ask_or_die do
    {:ok, _} = :pg.start_link()
    [a, b, c] = pids = for _ <- 1..3, do: Puppet.start()
    names = Map.new(Enum.zip(pids, ~w(a b c)))
    show = fn -> note(:pg.get_members(:room) |> Enum.map(&names[&1]) |> Enum.sort() |> Enum.join()) end
    for pid <- pids, do: :pg.join(:room, pid)
    show.()
    for _ <- 1..2, do: note(:pg.leave(:room, a) == :ok)
    Process.exit(b, :kill)
    sleep(100)
    show.()
    for pid <- :pg.get_members(:room), do: GenServer.cast(pid, noting("heard"))
    GenServer.stop(c)
    :pg.join(:room, b)
    sleep(100)
    note(length(:pg.which_groups()))
  end

  def a_value_lasts_as_long_as_its_holder do
    {:ok, _} = Registry.start_link(keys: :unique, name: Names)
    show = fn -> note(Enum.map_join(Registry.lookup(Names, "k"), &elem(&1, 1))) end
    pid = Puppet.start(fn -> Registry.register(Names, "k", "one") end)
    show.()
    GenServer.call(pid, fn _, _ -> {:reply, Registry.update_value(Names, "k", fn _ -> "two" end), nil} end)
    show.()
    Process.exit(pid, :kill)
    sleep(100)
    show.()
  end

  def a_task_can_be_polled_awaited_and_shut_down do
    start = &Task.Supervisor.async_nolink(tasks(), &1)
    task = start.(fn -> sleep(300); 7 end)
    note(Show.task(Task.yield(task, 50)))
    note(Show.task(Task.yield(task, 1000)))
    note(Show.task(Task.yield(start.(fn -> raise "no" end), 1000)))
    note(Show.outcome(fn -> Task.await(start.(fn -> raise "no" end)) end))
    task = start.(fn -> sleep(:infinity) end)
    note(Show.outcome(fn -> Task.await(task, 50) end))
    note(Process.alive?(task.pid))
    note(match?({:ok, _}, Task.shutdown(task)))
    note(Process.alive?(task.pid))
    task = start.(fn -> 8 end)
    sleep(100)
    note(Show.task(Task.shutdown(task)))
  end

  def a_task_ends_with_its_owner do
    {sup, owner} = {tasks(), Puppet.start()}
    task = GenServer.call(owner, fn _, _ -> {:reply, Task.Supervisor.async(sup, fn -> sleep(:infinity) end), nil} end)
    Process.exit(owner, :kill)
    sleep(100)
    note(Process.alive?(task.pid))
  end

  def a_static_task_is_temporary_unless_it_says_otherwise do
    runs = :counters.new(1, [])
    flaky = fn -> sleep(100); :counters.add(runs, 1, 1); note("try"); :counters.get(runs, 1) == 3 || raise "no" end
    again = Supervisor.child_spec({Task, flaky}, id: :again, restart: :transient)
    {:ok, sup} = Supervisor.start_link([{Task, fn -> note("once"); raise "no" end}, again], strategy: :one_for_one)
    sleep(600)
    counts = Supervisor.count_children(sup)
    note("#{counts.specs} #{counts.active}")
  end

  def already_started_names_the_child do
    spec = %{id: :a, start: {Puppet, :start_link, [fn -> {:ok, nil} end]}}
    {:ok, sup} = Supervisor.start_link([], strategy: :one_for_one)
    {:ok, pid} = Supervisor.start_child(sup, spec)
    note(Supervisor.start_child(sup, spec) == {:error, {:already_started, pid}})
  end

  def a_failing_child_is_not_active_and_answers_to_its_last_pid do
    {:ok, sup} = DynamicSupervisor.start_link(strategy: :one_for_one, max_restarts: 1000)
    {:ok, pid} = DynamicSupervisor.start_child(sup, fails_after_first_start(:a))
    show = fn -> counts = DynamicSupervisor.count_children(sup); note("#{counts.specs} #{counts.active}") end
    Process.exit(pid, :kill)
    sleep(250)
    show.()
    note(DynamicSupervisor.terminate_child(sup, pid))
    show.()
  end

  def terminating_a_failing_child_leaves_its_dependants_down do
    b = %{id: :b, start: {Puppet, :start_link, [fn -> note("b starts"); {:ok, nil} end]}}
    {:ok, sup} = Supervisor.start_link([fails_after_first_start(:a), b], strategy: :rest_for_one, max_restarts: 1000)
    Process.exit(elem(List.keyfind(Supervisor.which_children(sup), :a, 0), 1), :kill)
    sleep(250)
    note(Supervisor.terminate_child(sup, :a))
    sleep(250)
    counts = Supervisor.count_children(sup)
    note("#{counts.specs} #{counts.active}")
    Supervisor.restart_child(sup, :b)
  end

  def a_state_machine_postpones_events_and_times_out do
    {:ok, door} = :gen_statem.start(Door, 600, [])
    for event <- [{:pass, "a"}, {:code, "0"}, {:pass, "b"}], do: :gen_statem.cast(door, event)
    spawn(fn -> answer = :gen_statem.call(door, {:pass, "c"}); sleep(100); note(answer) end)
    sleep(100)
    for event <- [{:code, "1234"}, {:pass, "d"}, {:code, "1"}, {:code, "1234"}], do: :gen_statem.cast(door, event)
    sleep(900)
    for event <- ["hand", {:pass, "e"}], do: :gen_statem.cast(door, event)
    sleep(900)
    :gen_statem.cast(door, {:code, "1234"})
    sleep(900)
  end
end

Agent.start_link(fn -> [] end, name: Log)

lines =
  for {name, 0} <- Programs.__info__(:functions) do
    apply(Programs, name, [])
    ~s(  "#{name}": #{inspect(Log.take(), limit: :infinity)})
  end

IO.puts("{\n#{Enum.join(lines, ",\n")}\n}")
