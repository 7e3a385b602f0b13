import pytest

from examples import plain_otp, state_machine


async def test_the_plain_otp_example_keeps_its_balance_across_a_crash(capsys):
    await plain_otp.main()
    printed = capsys.readouterr().out.splitlines()
    assert printed[3] == "refused: the balance is only 60"
    assert "ZeroDivisionError" in printed[4]
    assert printed[5] == "after the restart, a third is 20"
    assert "bank/account/0: idle, 1 restarts" in printed


@pytest.mark.virtual_time
async def test_the_state_machine_example_lets_through_who_waited(capsys):
    await state_machine.main()
    printed = capsys.readouterr().out.splitlines()
    assert printed == ["still locked", "open", "Ada passes", "Grace passes", "through", "locked by state_timeout"]
