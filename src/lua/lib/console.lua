-- The module console.

local _, import = ...
local runtime = import('runtime')
local evaluate = import('console/evaluate')

local console = {eval = evaluate.run, completion_handler = import('console/complete'), delimiter = evaluate.set_delimiter}

function console.get_default_output()
    return {fmt = evaluate.default_output}
end

function console.set_default_output(format)
    evaluate.default_output = evaluate.check_output(format)
end

function console.eos()
    return evaluate.ENDINGS[evaluate.output()]
end

local function with_host(name, file)
    return function(...)
        if not runtime.is_trusted then
            error(('console.%s is not available, since the node has no script; start it with --app to allow that'):format(name), 2)
        end
        return import(file)[name](...)
    end
end
console.listen = with_host('listen', 'console/server')
console.start, console.connect = with_host('start', 'console/terminal'), with_host('connect', 'console/terminal')

return console
