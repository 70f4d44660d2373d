local fiber = require('fiber')

case('getenv and environ see what setenv has done', function()
    os.setenv('CASE_NAME', 'a=b')
    local before = {os.getenv('CASE_NAME'), os.environ().CASE_NAME, os.environ().PATH == os.getenv('PATH')}
    os.setenv('CASE_NAME', nil)
    return before, os.getenv('CASE_NAME'), os.environ().CASE_NAME
end)

case('a name with an equals sign is refused', function()
    return (pcall(os.setenv, 'A=B', 'c'))
end)

case('execute gives the wait status, and passes the variables on', function()
    os.setenv('CASE_STATUS', '3')
    return os.execute('true'), os.execute('exit $CASE_STATUS'), os.execute('kill -9 $$'), os.execute()
end)

case('execute works in any fiber', function()
    local results = fiber.channel(1)
    fiber.create(function() results:put(os.execute('exit 1')) end)
    return results:get()
end)
