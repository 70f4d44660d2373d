-- Brings a Tarantool's own LSN up to the given one, by writes that change nothing.
local goal = ...
while box.info.lsn < goal do
    local before = box.info.lsn
    box.atomic(function()
        for _ = 1, math.min(goal - before, 1000) do
            box.space._schema:delete({ '' })
        end
    end)
    assert(box.info.lsn > before, 'this Tarantool does not log a write without effect; run `lycosa rejoin` instead')
end
