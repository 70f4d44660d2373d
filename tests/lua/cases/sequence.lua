local create = box.schema.sequence.create

case('the defaults', function()
    local up, down = create('up'), create('down', {step = -2})
    return {up.name, up.step, up.min, up.max, up.start, up.cycle, up.cache}, {down.min, down.max, down.start}, up:next(), up:next(),
        down:next(), down:next(), box.sequence.up == up
end)
case('set, current and reset', function()
    local s = create('moved', {start = 5})
    return try(s.current, s), s:next(), s:set(20), s:current(), s:next(), s:reset(), s:next()
end)
case('the end of the range', function()
    local ending, cycling = create('ending', {max = 1}), create('cycling', {min = 0, max = 1, cycle = true})
    return ending:next(), try(ending.next, ending), cycling:next(), cycling:next(), cycling:next()
end)
case('bad options', function()
    return try(create, 'up'), create('up', {if_not_exists = true}).name, try(create, 'a', {step = 0}), try(create, 'a', {min = 5, max = 1}),
        try(create, 'a', {start = 0}), try(create, 'a', {stpe = 1}), try(create, 'a', {step = 'a'})
end)
case('alter and drop', function()
    local s = create('altered', {cycle = true})
    s:next()
    s:alter({step = 10, cycle = false, name = 'renamed'})
    return box.sequence.renamed.cycle, box.sequence.altered, s:next(), s:drop(), box.sequence.renamed,
        try(box.schema.sequence.drop, 'renamed'), box.schema.sequence.drop('renamed', {if_exists = true})
end)
case('a key that fills itself', function()
    local s = box.schema.space.create('auto')
    s:create_index('id', {sequence = true})
    local own = box.sequence.auto_seq
    return s:insert({box.NULL, 'a'}), s:insert({10}), s:insert({nil, 'b'}), s.index.id.sequence_id == own.id, try(own.drop, own),
        s:drop(), box.sequence.auto_seq
end)
case('a shared sequence outlives its space', function()
    local s, shared = box.schema.space.create('sharing'), create('shared', {start = 7})
    return try(s.create_index, s, 'id', {sequence = 'missing'}), s:create_index('id', {sequence = 'shared'}).name, s:insert({box.NULL}),
        try(s.create_index, s, 'b', {sequence = true}), s:drop(), shared:next()
end)
case('a sequence for the second part', function()
    local s = box.schema.space.create('second')
    local index = s:create_index('id', {parts = {1, 'string', 2, 'unsigned'}, sequence = {field = 2}})
    return s:insert({'a', box.NULL}), index.sequence_fieldno, index:alter({sequence = false}), s.index.id.sequence_id,
        box.sequence.second_seq, try(index.alter, index, {sequence = true})
end)
