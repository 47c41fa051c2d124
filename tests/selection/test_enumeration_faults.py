"""How listing devices is known to go wrong, whatever the vendor."""

import pytest

import hal_core as hal

UUID = "SIM-00000000-0000-4000-8000-00000000000{}".format


@pytest.mark.hal_sim(count=3)
@pytest.mark.parametrize(
    ("setting", "slots"),
    [(UUID(2), [2]), ("2,0", [2, 0]), ("0,7,1", [0]), ("", []), ("-1", []), ("NoDevFiles", [])],
)
def test_only_an_unset_variable_shows_every_device(hal_sim, setting, slots):
    assert len(hal.devices("sim")) == 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAL_SIM_VISIBLE_DEVICES", setting)
        assert [device.info.uuid for device in hal.devices("sim")] == [UUID(n) for n in slots]
        assert "cpu:0" in map(str, hal.devices())


def test_load_and_lock_belong_to_the_card_and_not_to_its_index(hal_sim, program):
    holder = program("say(names(hal.lease())); pause()", HAL_SIM_VISIBLE_DEVICES="1,0")
    assert holder.line() == "sim:0"
    assert [one.devices for one in hal.leases()] == [("sim:1",)]
    hal_sim.set_load("sim:1", utilization=0.75)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAL_SIM_VISIBLE_DEVICES", "1,0")
        assert hal.device("sim:0").usage().utilization == 0.75
        assert hal.lease().device.info.uuid == UUID(0)


def test_listing_and_leasing_do_not_spoil_a_fork_but_using_a_device_does(hal_sim, program):
    process = program("""
        def fork_and_allocate():
            if os.fork() == 0:
                try:
                    say(hal.device().zeros(2).numpy())
                except hal.HalError as error:
                    say(error)
                os._exit(0)
            os.wait()

        [device.usage() for device in hal.devices()]
        device = hal.lease().device
        fork_and_allocate()
        kept = device.tensor([7.0])
        fork_and_allocate()
        say(kept.numpy())
    """)
    assert process.line() == "[0. 0.]"
    assert "spawn" in process.line()
    assert process.line() == "[7.]"


def test_only_the_chosen_device_is_opened_and_visibility_is_frozen_only_then(hal_sim, program):
    process = program("""
        say([name for name in sys.modules if name.endswith(".plugin") and "contract" not in name])
        import warnings
        from hal_core.testing.sim.context import SimContext
        opened, construct = [], SimContext.__init__
        SimContext.__init__ = lambda *args: (opened.append(args[1].uuid), construct(*args))[1]
        say(len(hal.devices("sim")), opened)
        os.environ["HAL_SIM_VISIBLE_DEVICES"] = "1"
        hal.lease(backend="sim").device.zeros(1)
        say(*opened)
        os.environ["HAL_SIM_VISIBLE_DEVICES"] = "0"
        with warnings.catch_warnings(record=True) as seen:
            say(hal.device("sim").info.uuid, seen[0].message)
    """)
    assert [process.line() for _ in range(3)] == ["[]", "2 []", UUID(1)]
    assert process.line().startswith(f"{UUID(1)} HAL_SIM_VISIBLE_DEVICES changed after")
